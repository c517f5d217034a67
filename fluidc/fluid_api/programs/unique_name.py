"""Names for variables and parameters. Checkpoints match by name, so the numbering is Fluid's."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fluidc.fluid_api.programs.guarded import Guarded

__all__ = ["generate", "guard", "switch"]


class UniqueNameGenerator:
    """Counts the uses of each key."""

    def __init__(self, prefix: str | None = None) -> None:
        self.prefix = prefix or ""
        self.ids: Counter[str] = Counter()

    def __call__(self, key: str) -> str:
        # With the key in place no Python code runs in the count, so threads get distinct names.
        self.ids.setdefault(key, 0)
        count = self.ids[key] = self.ids[key] + 1
        return f"{self.prefix}{key}_{count - 1}"


class Numbering(NamedTuple):
    """What `switch` returns: Fluid's pair, which also serves as the generator alone."""

    generator: UniqueNameGenerator
    # Only dygraph mode has one.
    name_checker: None = None

    def __call__(self, key: str) -> str:
        return self.generator(key)


_generator = Guarded("name generator", UniqueNameGenerator())


def current_generator() -> UniqueNameGenerator:
    return _generator.get()


def generate(key: str) -> str:
    """`key_0` on the first call, then `key_1`, and so on."""
    return _generator.get()(key)


def switch(
    new_generator: UniqueNameGenerator | Numbering | None = None, new_para_name_checker: None = None
) -> Numbering:
    """Number names afresh, or with `new_generator`. The result, or its two halves, switch back."""
    if new_para_name_checker is not None:
        raise TypeError(f"new_para_name_checker must be None, but is {new_para_name_checker!r}")
    return Numbering(_generator.switch(_as_generator(new_generator)))


def _as_generator(given: UniqueNameGenerator | Numbering | None) -> UniqueNameGenerator:
    return given.generator if isinstance(given, Numbering) else given or UniqueNameGenerator()


@contextlib.contextmanager
def guard(
    new_generator: UniqueNameGenerator | Numbering | str | bytes | None = None,
) -> Iterator[None]:
    """Number names afresh inside the `with` block; a string becomes their prefix."""
    if isinstance(new_generator, bytes):
        new_generator = new_generator.decode()
    if isinstance(new_generator, str):
        new_generator = UniqueNameGenerator(new_generator)
    with _generator.guard(_as_generator(new_generator)):
        yield
