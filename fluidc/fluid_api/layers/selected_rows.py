"""Reading a sparse gradient, which is a set of rows."""

from fluidc.fluid_api.layers.builder import Layer, check_variable
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType

__all__ = ["get_tensor_from_selected_rows", "merge_selected_rows"]


def _of_rows(kind: str, x: Variable, name: str | None) -> Variable:
    if check_variable(x, "x", kind).type != VarType.SELECTED_ROWS:
        raise TypeError(f"{kind}: x must be SELECTED_ROWS, such as a sparse gradient, but is {x}")
    return Layer(kind, name).op(kind, {"X": x})


def merge_selected_rows(x: Variable, name: str | None = None) -> Variable:
    """The same sparse tensor with its rows in ascending order, and repeated ones added up.

    Args:
        x: A `SELECTED_ROWS` variable, which holds some rows of a table and their numbers, such as
            the gradient of `embedding(is_sparse=True)`. A dense tensor is refused.

    Returns:
        A `SELECTED_ROWS` variable in which each row appears once.
    """
    return _of_rows("merge_selected_rows", x, name)


def get_tensor_from_selected_rows(x: Variable, name: str | None = None) -> Variable:
    """The rows that a sparse tensor holds, without their numbers.

    Args:
        x: A `SELECTED_ROWS` variable, such as the gradient of `embedding(is_sparse=True)`. A dense
            tensor is refused.

    Returns:
        A dense `[rows held, width]`, and not the whole table. Repeated rows stay apart, unless
        `merge_selected_rows` came first.
    """
    return _of_rows("get_tensor_from_selected_rows", x, name)
