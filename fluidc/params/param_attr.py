"""ParamAttr: how a layer should make a parameter."""

from typing import Any

from fluidc.params.initializer import Initializer

__all__ = ["ParamAttr", "WeightNormParamAttr"]


class Regularizer:
    """What a parameter can name as its regularizer. `training` has the kinds."""


class ParamAttr:
    """A parameter's name, initializer, learning-rate factor and regularizer.

    Layers that give the same name share the parameter: the first initializer counts, and the last
    of the other fields. Wherever a ParamAttr is expected, a name, an initializer or a regularizer
    will do, and `bias_attr=False` leaves the bias out.
    """

    def __init__(
        self,
        name: str | None = None,
        initializer: Initializer | None = None,
        learning_rate: float = 1.0,
        regularizer: Regularizer | None = None,
        trainable: bool = True,
        do_model_average: bool = True,
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise ValueError(f"a ParamAttr's name must be a non-empty string, but is {name!r}")
        if initializer is not None and not isinstance(initializer, Initializer):
            raise TypeError(f"initializer must be an Initializer, but is {initializer!r}")
        self.name = name
        self.initializer = initializer
        self.learning_rate = learning_rate
        self.regularizer = regularizer
        self.trainable = trainable
        self.do_model_average = do_model_average

    @staticmethod
    def to_attr(value: Any) -> Any:
        """A ParamAttr, a list of them, or False."""
        if value is None or value is True:
            return ParamAttr()
        if value is False or isinstance(value, ParamAttr):
            return value
        if isinstance(value, list | tuple):
            return [ParamAttr.to_attr(item) for item in value]
        if isinstance(value, str):
            return ParamAttr(name=value)
        if isinstance(value, Initializer):
            return ParamAttr(initializer=value)
        if isinstance(value, Regularizer):
            return ParamAttr(regularizer=value)
        raise TypeError(f"expected a ParamAttr, a name or an initializer, but got {value!r}")

    # Fluid's name, which users' own layers call.
    _to_attr = to_attr


class WeightNormParamAttr(ParamAttr):
    """Makes a weight `g * v / |v|` from the parameters `<name>_g` and `<name>_v`.

    Each slice along `dim` has a length of its own; without `dim`, the whole weight has one. The
    initializer sets v, and g begins as `|v|`.
    """

    def __init__(
        self,
        dim: int | None = None,
        name: str | None = None,
        initializer: Initializer | None = None,
        learning_rate: float = 1.0,
        regularizer: Regularizer | None = None,
        trainable: bool = True,
        do_model_average: bool = False,
    ) -> None:
        super().__init__(name, initializer, learning_rate, regularizer, trainable, do_model_average)
        if dim is not None and not hasattr(dim, "__index__"):
            raise TypeError(f"dim must be an integer or None, but is {dim!r}")
        self.dim = dim
