"""What to tell someone whose script fails because Paddle's environment is missing."""

_INSTALL = "pip install 'fluidc[paddle]'"
_IN_THE_EXTRA = (
    "cv2 distutils matplotlib nltk PIL pkg_resources prettytable requests setuptools six yaml"
)
# Paddle needed these for itself, and few scripts import them.
_ALSO_CAME_WITH_PADDLE = "astor decorator funcsigs gast graphviz objgraph rarfile"
_ARRAY_AS_NUMBER = (
    "only 0-dimensional arrays can be converted to Python scalars",
    "real number is required, not numpy.ndarray",
    "must be real number, not numpy.ndarray",
)


def remedy_for(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        came = f"fluidc: Paddle used to install {error.name}. To get it, run:"
        if error.name in _IN_THE_EXTRA.split():
            return f"{came} {_INSTALL}"
        if error.name in _ALSO_CAME_WITH_PADDLE.split():
            return f"{came} pip install {error.name}"
    if isinstance(error, TypeError) and any(words in str(error) for words in _ARRAY_AS_NUMBER):
        return (
            "fluidc: since 2.4, NumPy does not take an array of one element for a number. Call "
            f".item() on the array, or get an earlier NumPy with: {_INSTALL}"
        )
    if isinstance(error, ValueError) and "has an inhomogeneous shape" in str(error):
        return "fluidc: since 1.24, NumPy needs dtype=object for rows of different lengths"
    return None
