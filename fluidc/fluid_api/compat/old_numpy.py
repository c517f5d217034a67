"""The names that NumPy 1.21, the last for Paddle 1.8's Python, had and later versions lack."""

import ast
import ctypes
import gc
import importlib.util
import math
import pickle
import sys
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.values import Array

# NumPy kept these out of `import *`, where they would hide the built-ins.
_BUILTINS = {
    "bool": bool,
    "complex": complex,
    "float": float,
    "int": int,
    "long": int,
    "object": object,
    "str": str,
    "unicode": str,
}
# Each name of today's NumPy, with the other names that it had.
_RENAMED = {
    "all": "alltrue",
    "any": "sometrue",
    "asmatrix": "mat",
    "bool_": "bool8",
    "bytes_": "string_ bytes0 Bytes0",
    "char.compare_chararrays": "compare_chararrays",
    "clongdouble": "clongfloat longcomplex",
    "complex64": "singlecomplex",
    "complex128": "cfloat complex_",
    "cumprod": "cumproduct",
    "datetime64": "Datetime64",
    "exceptions.AxisError": "AxisError",
    "exceptions.ComplexWarning": "ComplexWarning",
    "exceptions.ModuleDeprecationWarning": "ModuleDeprecationWarning",
    "exceptions.RankWarning": "RankWarning",
    "exceptions.TooHardError": "TooHardError",
    "exceptions.VisibleDeprecationWarning": "VisibleDeprecationWarning",
    "float64": "float_",
    "genfromtxt": "ndfromtxt",
    "inf": "Inf Infinity infty PINF",
    "intp": "int0",
    "lib.add_docstring": "add_docstring",
    "lib.add_newdoc": "add_newdoc",
    "lib.array_utils.byte_bounds": "byte_bounds",
    "lib.npyio.DataSource": "DataSource",
    "longdouble": "longfloat",
    "nan": "NaN NAN",
    "object_": "object0",
    "prod": "product",
    "rec.format_parser": "format_parser",
    "round": "round_",
    "sctypeDict": "typeDict",
    "str_": "unicode_ str0 Str0",
    "trapezoid": "trapz",
    "uint64": "Uint64",
    "uintp": "uint0",
    "void": "void0",
    "vstack": "row_stack",
}
_CONSTANTS = {
    "NINF": -np.inf,
    "NZERO": -0.0,
    "PZERO": 0.0,
    "CLIP": 0,
    "WRAP": 1,
    "RAISE": 2,
    "MAY_SHARE_BOUNDS": 0,
    "MAY_SHARE_EXACT": -1,
    "BUFSIZE": 8192,
    "MAXDIMS": 32,
}
_SCALAR_TYPES = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
    "float": [np.float16, np.float32, np.float64, np.longdouble],
    "complex": [np.complex64, np.complex128, np.clongdouble],
    "others": [bool, object, bytes, str, np.void],
}
# The modules of `numpy.lib` from which editors used to import NumPy's functions.
_LIB_MODULES = (
    "arraypad arraysetops function_base histograms index_tricks nanfunctions polynomial shape_base "
    "twodim_base type_check ufunclike utils"
)


def restore_old_numpy() -> None:
    """Add what is missing. Nothing that works in this NumPy changes."""
    names = vars(np)
    for name, value in {**_BUILTINS, "math": math, "warnings": warnings}.items():
        names.setdefault(name, value)
    for name, value in _dropped_names().items():
        if name not in names:
            names[name] = value
            names["__all__"].append(name)
    names["fromstring"] = _fromstring
    _restore_modules()
    _restore_methods()


def _dropped_names() -> dict[str, Any]:
    kinds = set(np.sctypeDict.values())
    names: dict[str, Any] = {
        **_CONSTANTS,
        "alen": lambda a: len(np.atleast_1d(a)),
        "asfarray": _asfarray,
        "asscalar": lambda a: a.item(),
        "cast": _ByType({kind: _caster(kind) for kind in kinds}),
        "fastCopyAndTranspose": lambda a: np.asarray(a).T.copy(),
        "find_common_type": _find_common_type,
        "in1d": lambda ar1, *rest, **options: np.isin(np.ravel(ar1), *rest, **options),
        "issctype": lambda rep: (
            isinstance(rep, type | np.dtype) and _type_of(rep) is not np.object_
        ),
        "issubclass_": lambda arg1, arg2: isinstance(arg1, type) and issubclass(arg1, arg2),
        "issubsctype": lambda arg1, arg2: issubclass(_type_of(arg1), _type_of(arg2)),
        "loads": pickle.loads,
        "mafromtxt": lambda fname, **options: np.genfromtxt(fname, usemask=True, **options),
        "maximum_sctype": _maximum_sctype,
        "msort": lambda a: np.sort(a, axis=0),
        "nbytes": _ByType({kind: np.dtype(kind).itemsize for kind in kinds}),
        "obj2sctype": _obj2sctype,
        "recfromcsv": _recfromcsv,
        "recfromtxt": _recfromtxt,
        "safe_eval": ast.literal_eval,
        "sctype2char": lambda sctype: np.dtype(_type_of(sctype)).char,
        "sctypes": _SCALAR_TYPES,
    }
    for path, old_names in _RENAMED.items():
        value: Any = np
        for part in path.split("."):
            value = getattr(value, part, None)
        # NumPy 1.26 lacks some of the new names, and has the old ones.
        if value is not None:
            names.update(dict.fromkeys(old_names.split(), value))
    return names


def _type_of(thing: Any) -> type:
    if isinstance(thing, type) and issubclass(thing, np.generic):
        return thing
    return thing.dtype.type if isinstance(thing, np.ndarray) else np.dtype(thing).type


def _obj2sctype(rep: Any, default: Any = None) -> Any:
    try:
        return _type_of(rep)
    except TypeError:
        return default


def _maximum_sctype(t: Any) -> Any:
    kind = _type_of(t)
    widest = {"i": np.int64, "u": np.uint64, "f": np.longdouble, "c": np.clongdouble}
    return widest.get(np.dtype(kind).kind, kind)


class _ByType(dict[type, Any]):
    """Any spelling of a dtype is a key."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(_type_of(key))


def _caster(kind: type) -> Any:
    return lambda x: np.asarray(x).astype(kind)


def _asfarray(a: Any, dtype: Any = np.float64) -> Array:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else np.float64)


def _find_common_type(array_types: Any, scalar_types: Any) -> Any:
    """The scalars count only if they are of a higher kind than the arrays."""
    if not array_types or not scalar_types:
        return np.result_type(*array_types, *scalar_types)
    arrays, scalars = np.result_type(*array_types), np.result_type(*scalar_types)
    rank = "buifcSUVOMm".index
    return np.result_type(arrays, scalars) if rank(scalars.kind) > rank(arrays.kind) else arrays


def _recfromtxt(fname: Any, **options: Any) -> Any:
    options.setdefault("dtype", None)
    return np.genfromtxt(fname, **options).view(np.recarray)


def _recfromcsv(fname: Any, **options: Any) -> Any:
    defaults = {"case_sensitive": "lower", "names": True, "delimiter": ","}
    return _recfromtxt(fname, **{**defaults, **options})


_parse_text = np.fromstring


def _fromstring(
    string: Any, dtype: Any = float, count: int = -1, sep: str = "", **options: Any
) -> Array:
    if sep:
        return _parse_text(string, dtype, count, sep=sep, **options)
    data = string.encode() if isinstance(string, str) else string
    return np.frombuffer(data, dtype, count, **options).copy()


def _restore_modules() -> None:
    values = {name: vars(np).get(name) for name in np.__all__ if not name.startswith("_")}
    members = {name: value for name, value in values.items() if not _is_module(value)}
    for name in _LIB_MODULES.split():
        _add_module(np.lib, name, members)
    for name, member in members.items():
        vars(np.lib).setdefault(name, member)
    _add_module(np, "compat", {"basestring": str, "long": int, "unicode": str})


def _is_module(value: Any) -> bool:
    # None stands for one that NumPy imports on demand.
    return value is None or isinstance(value, ModuleType)


def _add_module(parent: ModuleType, name: str, members: dict[str, Any]) -> None:
    path = f"{parent.__name__}.{name}"
    if importlib.util.find_spec(path) is None:
        vars(parent)[name] = sys.modules[path] = module = ModuleType(path)
        vars(module).update(members)


def _itemset(array: Array, *arguments: Any) -> None:
    *position, value = arguments
    index = position[0] if len(position) == 1 else tuple(position)
    if isinstance(index, tuple) and index:
        array[index] = value
    elif position or array.size == 1:
        array.flat[index if position else 0] = value
    else:
        raise ValueError(f"itemset needs an index for an array of {array.size} elements")


def _restore_methods() -> None:
    methods = {
        "itemset": _itemset,
        "newbyteorder": lambda array, order="S": array.view(array.dtype.newbyteorder(order)),
        "ptp": lambda array, *rest, **options: np.ptp(np.asarray(array), *rest, **options),
        "tostring": lambda array, order="C": array.tobytes(order),
    }
    missing = {name: method for name, method in methods.items() if not hasattr(np.ones(1), name)}
    # A class written in C refuses `setattr`, but its dictionary can be reached.
    (members,) = gc.get_referents(vars(np.ndarray))
    members.update(missing)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))
