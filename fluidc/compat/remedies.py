"""What to tell someone whose script fails because Paddle's environment is missing."""

_INSTALL = "pip install 'fluidc[paddle]'"
_CAME_WITH_PADDLE = {"six", "yaml", "pkg_resources", "setuptools", "distutils"}
_ARRAY_AS_NUMBER = (
    "only 0-dimensional arrays can be converted to Python scalars",
    "real number is required, not numpy.ndarray",
    "must be real number, not numpy.ndarray",
)


def remedy_for(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name in _CAME_WITH_PADDLE:
        return f"fluidc: Paddle used to install {error.name}. To get it, run: {_INSTALL}"
    if isinstance(error, TypeError) and any(words in str(error) for words in _ARRAY_AS_NUMBER):
        return (
            "fluidc: since 2.4, NumPy does not take an array of one element for a number. Call "
            f".item() on the array, or get an earlier NumPy with: {_INSTALL}"
        )
    return None
