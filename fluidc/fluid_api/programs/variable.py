"""Variables: the named values of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from fluidc.fluid_api.programs import quirks, truth
from fluidc.fluid_api.programs.late_settings import Setting
from fluidc.fluid_api.programs.pickling import Versioned
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType, as_var_type
from fluidc.graph_compiler.roles import GRAD_SUFFIX

if TYPE_CHECKING:
    from fluidc.fluid_api.programs.program import Block, Operator


class Variable(Versioned):
    """A tensor, or a container of tensors, in a program. It has a shape, but no value.

    `fluid.data` and the layers make variables, and `Executor.run` computes them. Arithmetic,
    comparisons, `@` and indexing append operators, as layers do.

    Attributes:
        name: What feeds, fetches and scopes call it.
        shape: A tuple, with -1 for each size that is not known until a run.
        dtype: A member of `fluid.core.VarDesc.VarType`.
        lod_level: How many levels of sequences its rows form.
        stop_gradient: Whether no gradient passes through the variable, as after `detach()`.
        block: The `Block` that declares it.

    Example:
        >>> x = fluid.data("x", [-1, 3])
        >>> y = (x[:, 1:] + 1).sum(1)
        >>> run(y, x=np.float32([[1, 2, 3]])).tolist()
        [7.0]
    """

    _STORED: ClassVar[tuple[str, ...]] = (
        "block", "name", "shape", "dtype", "lod_level", "type", "_persistable", "stop_gradient",
        "is_data", "need_check_feed",
    )  # fmt: skip
    _TRANSIENT = ("sameness", "is_placeholder", "is_count")

    # These append operators, so layers/operators.py supplies them.
    astype: ClassVar[Callable[..., Variable]]
    mean: ClassVar[Callable[..., Variable]]
    sum: ClassVar[Callable[..., Variable]]
    __matmul__: ClassVar[Callable[..., Variable]]
    __getitem__: ClassVar[Callable[..., Variable]]
    __neg__: ClassVar[Callable[..., Variable]]
    __add__: ClassVar[Callable[..., Variable]]
    __radd__: ClassVar[Callable[..., Variable]]
    __sub__: ClassVar[Callable[..., Variable]]
    __rsub__: ClassVar[Callable[..., Variable]]
    __mul__: ClassVar[Callable[..., Variable]]
    __rmul__: ClassVar[Callable[..., Variable]]
    __truediv__: ClassVar[Callable[..., Variable]]
    __rtruediv__: ClassVar[Callable[..., Variable]]
    __floordiv__: ClassVar[Callable[..., Variable]]
    __rfloordiv__: ClassVar[Callable[..., Variable]]
    __pow__: ClassVar[Callable[..., Variable]]
    __rpow__: ClassVar[Callable[..., Variable]]
    __mod__: ClassVar[Callable[..., Variable]]
    __rmod__: ClassVar[Callable[..., Variable]]
    __eq__: ClassVar[Callable[..., Any]]
    __lt__: ClassVar[Callable[..., Variable]]
    __le__: ClassVar[Callable[..., Variable]]
    __gt__: ClassVar[Callable[..., Variable]]
    __ge__: ClassVar[Callable[..., Variable]]

    # NumPy must leave `array + variable` to the reflected methods.
    __array_ufunc__ = None
    stop_gradient: Any = Setting()
    # Only the result of `==` or `!=` between two variables has one.
    sameness: truth.Sameness | None = None
    # Whether it has `stop_gradient` only because it began as a constant.
    is_placeholder = False
    # Whether it is a `.sum()` of integers or bools, whose `/` keeps the fraction.
    is_count = False
    # An `ErrorClipByValue` that `minimize` applies to this variable's gradient.
    error_clip: Any = None

    def __init__(
        self,
        block: Block,
        name: str,
        shape: Sequence[int | None] | None = None,
        dtype: Any = None,
        lod_level: int | None = None,
        type: VarType = VarType.LOD_TENSOR,
        persistable: bool = False,
        stop_gradient: bool = False,
        is_data: bool = False,
        need_check_feed: bool = False,
        error_clip: Any = None,
    ) -> None:
        self.block = block
        self.name = name
        self.shape: tuple[int, ...] = normal_shape(() if shape is None else shape)
        self.dtype = VarType.FP32 if dtype is None else as_var_type(dtype)
        self.lod_level = lod_level or 0
        self.type = type
        self._persistable = bool(persistable)
        vars(self)["stop_gradient"] = stop_gradient
        self.is_data = is_data
        self.need_check_feed = need_check_feed
        if error_clip is not None:
            self.error_clip = error_clip

    @property
    def persistable(self) -> bool:
        """Whether the value lives in the scope from run to run."""
        return self._persistable

    @persistable.setter
    def persistable(self, value: bool) -> None:
        self._persistable = bool(value)
        self.block.program.mark_changed()

    @property
    def requires_grad(self) -> bool:
        """PyTorch's flag: the opposite of `stop_gradient`."""
        return not self.stop_gradient

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.stop_gradient = not value

    @property
    def trainable(self) -> Any:
        """Only a parameter can be frozen, and not the result of its layer."""
        if "trainable" not in vars(self):
            raise AttributeError(f"'{self.name}' is not a parameter, and has no trainable")
        return vars(self)["trainable"]

    @trainable.setter
    def trainable(self, value: Any) -> None:
        is_result = not self.persistable and not self.is_data
        if is_result and not value and not quirks.active.trains_by_fluids_rules:
            raise AttributeError(
                f"'{self.name}' is the result of a layer, so trainable would freeze nothing. Set "
                "it on the layer's parameters, or set stop_gradient to freeze all that leads here"
            )
        vars(self)["trainable"] = value

    @property
    def grad_name(self) -> str:
        """The name of its gradient, such as `w@GRAD`."""
        return self.name + GRAD_SUFFIX

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """The declaration on one line; `with_details` adds `stop_gradient`."""
        notes = [f"lod_level={self.lod_level}"] if self.lod_level else []
        if self.type != VarType.LOD_TENSOR:
            notes.append(self.type.name)
        if self.persistable:
            notes.append("parameter" if isinstance(self, Parameter) else "persistable")
        if with_details:
            notes.append(f"stop_gradient={self.stop_gradient}")
        return " ".join([f"{self.name}: {NUMPY_DTYPES[self.dtype]}{list(self.shape)}", *notes])

    def __repr__(self) -> str:
        return self.to_string()

    def __iter__(self) -> Iterator[Variable]:
        if not self.shape or self.shape[0] < 0:
            raise TypeError(f"cannot iterate over '{self.name}': its first size is unknown")
        return (self[i] for i in range(self.shape[0]))

    def __bool__(self) -> bool:
        return truth.truth_of(self)

    def __contains__(self, item: object) -> bool:
        raise TypeError(
            f"'{self.name}' has no value while the program is built, so `in` cannot search it. Use "
            "layers.reduce_any(x == item)"
        )

    def last_writer(self) -> Operator | None:
        """The last operator of the variable's block that writes it."""
        for op in reversed(self.block.ops):
            if any(self.name in names for names in op.outputs.values()):
                return op
        return None

    __hash__ = object.__hash__


class Parameter(Variable):
    """A persistable variable that optimizers update. Its value is in the scope, under its name.

    Attributes:
        trainable: False freezes the parameter, before or after `minimize`.
        regularizer: Its own regularizer, or None.
        optimize_attr: A dict whose `learning_rate` multiplies the optimizer's rate.
    """

    _STORED = (
        *Variable._STORED,
        "trainable", "optimize_attr", "regularizer", "do_model_average", "gradient_clip_attr",
    )  # fmt: skip

    trainable: Any = Setting()
    optimize_attr: Any = Setting()
    regularizer: Any = Setting()
    gradient_clip_attr: Any = Setting()
    do_model_average: bool | None

    def __init__(
        self,
        block: Block,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        trainable: bool = True,
        optimize_attr: dict[str, Any] | None = None,
        regularizer: Any = None,
        do_model_average: bool | None = None,
        gradient_clip_attr: Any = None,
        stop_gradient: bool = False,
        persistable: bool = True,
        **declaration: Any,
    ) -> None:
        if not persistable:
            raise ValueError(f"parameter '{name}' must be persistable")
        super().__init__(block, name, shape, dtype, persistable=True, **declaration)
        if not self.shape or min(self.shape) < 0:
            raise ValueError(f"parameter '{name}' needs a fully known shape, but has {list(shape)}")
        self.set_training(trainable, optimize_attr, regularizer, do_model_average)
        vars(self).update(gradient_clip_attr=gradient_clip_attr, stop_gradient=stop_gradient)

    def set_training(
        self,
        trainable: bool,
        optimize_attr: dict[str, Any] | None,
        regularizer: Any,
        do_model_average: bool | None,
    ) -> None:
        """Replace all that decides how a later `minimize` trains it."""
        vars(self).update(
            trainable=trainable,
            stop_gradient=False,
            optimize_attr=optimize_attr or {"learning_rate": 1.0},
            regularizer=regularizer,
            do_model_average=do_model_average,
            gradient_clip_attr=None,
        )

    @property
    def requires_grad(self) -> bool:
        """PyTorch's flag: whether it is `trainable`, and has no `stop_gradient`."""
        return self.trainable and not self.stop_gradient

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.trainable = bool(value)
        if value:
            self.stop_gradient = False


def normal_shape(shape: Sequence[int | None]) -> tuple[int, ...]:
    """`shape` as a tuple of ints, with -1 for each unknown size."""
    try:
        return tuple(-1 if size is None else max(size.__index__(), -1) for size in shape)
    except (TypeError, AttributeError):
        raise TypeError(f"shape must be a list or tuple of integers, but is {shape!r}") from None
