from fluidc.errors import EnforceNotMet, EOFException
from fluidc.graph import dtypes

__all__ = ["EOFException", "EnforceNotMet", "VarDesc"]


class VarDesc:
    VarType = dtypes.VarType
