"""ParamAttr: how a layer should make a parameter."""

from typing import Any

from fluidc.fluid_api.params.initializer import Initializer

__all__ = ["ParamAttr", "WeightNormParamAttr"]


class Regularizer:
    """What a parameter can name as its regularizer. `training` has the kinds."""


class ParamAttr:
    """How a layer makes a parameter, given as its `param_attr` or `bias_attr`.

    Layers that give the same name share the parameter: the first initializer counts, and the last
    of the other fields, though a name alone changes nothing. Wherever a ParamAttr is expected, a
    name, an initializer or a regularizer will do, and `bias_attr=False` leaves the bias out.

    Args:
        name: Its name in the program, the scope and checkpoints. By default a new one, such as
            `fc_0.w_0`.
        initializer: By default the layer's choice, which is usually `Xavier` for a weight and zeros
            for a bias.
        learning_rate: A factor on the optimizer's rate.
        regularizer: An `L1Decay` or `L2Decay`, which replaces the optimizer's `regularization`.
        trainable: False freezes the parameter.
        do_model_average: Whether `ModelAverage` and `ExponentialMovingAverage` cover it.

    Example:
        >>> x, shared = fluid.data("x", [-1, 4]), fluid.ParamAttr("w")
        >>> for _ in range(2):
        ...     x = layers.fc(x, 4, param_attr=shared, bias_attr=False)
        >>> [p.name for p in fluid.default_main_program().all_parameters()]
        ['w']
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

    @property
    def is_only_a_name(self) -> bool:
        """Whether it refers to a parameter, and says nothing about it."""
        is_a_number = isinstance(self.learning_rate, int | float)
        return is_a_number and vars(self) == vars(ParamAttr(self.name))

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
    """A ParamAttr whose weight is `g * v / norm(v)`, from parameters `<name>_g` and `<name>_v`.

    Args:
        dim: Each slice along this axis has a length `g` of its own, so 1 gives one to each output
            of an `fc`. With None, the whole weight has one.
        name: The start of the two parameters' names.
        initializer: Sets `v`. `g` begins as `norm(v)`, so the weight begins as `v`.
        learning_rate, regularizer, trainable, do_model_average: As for `ParamAttr`, for both.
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
