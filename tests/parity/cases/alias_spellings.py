"""Spellings that work in Paddle's environment, Python 3.7 with NumPy 1.21, and under the alias."""

import base64
import collections
import fractions
import importlib
import inspect

import numpy as np
from harness import case, under_alias

TYPES = (
    "bool8 bytes0 cfloat clongfloat complex complex_ float float_ int int0 long longcomplex "
    "longfloat object object0 singlecomplex str str0 string_ uint0 unicode unicode_ void0"
)
NUMBERS = "CLIP Inf Infinity NAN NINF NZERO NaN PINF PZERO RAISE WRAP infty"
WARNINGS = "AxisError ComplexWarning RankWarning TooHardError VisibleDeprecationWarning"


@case
def numpy_names(fluid):
    under_alias(fluid)
    starred = {}
    exec("from numpy import *", starred)  # noqa: S102 (a function cannot hold this import)
    return {
        "types": [np.dtype(getattr(np, name)).str for name in TYPES.split()],
        "numbers": [repr(getattr(np, name)) for name in NUMBERS.split()],
        "classes": [getattr(np, name).__name__ for name in WARNINGS.split()],
        "sctypes": {kind: [np.dtype(t).str for t in types] for kind, types in np.sctypes.items()},
        "starred": [name in starred for name in ("mat", "NaN", "int", "object")],
    }


@case
def numpy_functions(fluid):
    under_alias(fluid)
    x = np.array([[3, 1], [0, 2]])
    of_one = "alen alltrue asfarray cumproduct fastCopyAndTranspose mat msort product round_ trapz"
    results = {name: np.asarray(getattr(np, name)(x)) for name in of_one.split()}
    with open("table", "w") as file:
        file.write("A,b\n1,2.5\n3,4\n")
    common = [([np.float32], [np.int64, np.float64]), ([np.int8], [np.float32]), ([], ["i2", "u2"])]
    return dict(
        results,
        in1d=np.in1d(x, [1, 2], invert=True),
        cast=np.cast["float32"](x),
        binary=np.fromstring(b"\x01\x02\x03", np.uint8),
        text=np.fromstring("1 2", int, sep=" "),
        pad=np.lib.pad(x, 1),
        append=importlib.import_module("numpy.lib.function_base").append(x, 5),
        rows=np.row_stack([x, x]),
        table=np.recfromcsv("table").b,
        numbers=[np.asscalar(x[0, :1]), np.nbytes["f"], np.math.factorial(3), np.safe_eval("[1]")],
        common=[np.find_common_type(*types).str for types in common],
        kinds=[np.sctype2char(x), np.obj2sctype(x).__name__, np.maximum_sctype("i1").__name__],
        answers=[
            np.issctype(int),
            np.issctype(list),
            np.issubsctype(x, int),
            np.issubclass_(1, int),
        ],
    )


@case
def array_methods(fluid):
    under_alias(fluid)
    x = np.array([[3, 1], [0, 2]], "int16")
    x.itemset(2, 9)
    x.itemset((0, 1), 5)
    x.itemset(1, 1, 7)
    return {"bytes": list(x.tostring()), "ptp": x.ptp(axis=0), "swapped": x.newbyteorder().tolist()}


@case
def python_names(fluid):
    under_alias(fluid)
    kinds = collections.Sequence, collections.Hashable, collections.MutableSet
    return {
        "containers": [isinstance((), kind) for kind in kinds],
        "arguments": inspect.getargspec(lambda a, b=1, **c: 0)._asdict(),
        "others": [fractions.gcd(4, 6), base64.encodestring(b"a").decode()],
    }
