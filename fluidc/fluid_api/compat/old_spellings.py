"""Spellings of Fluid's day, which Python and the packages that came with Paddle have dropped."""

import base64
import collections
import collections.abc
import contextlib
import fractions
import functools
import inspect
import math
import threading
import time
from typing import Any, NamedTuple

from fluidc.fluid_api.compat.old_numpy import restore_old_numpy


@functools.cache
def restore_old_spellings() -> None:
    """Make `np.int`, `collections.Sequence`, `yaml.load(file)` and the like work."""
    restore_old_numpy()
    _restore_python()
    with contextlib.suppress(ImportError):
        _restore_yaml()
    with contextlib.suppress(ImportError):
        _restore_pillow()


def _add_missing(owner: Any, **members: Any) -> None:
    for name, member in members.items():
        if name not in vars(owner):
            setattr(owner, name, member)


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def _restore_python() -> None:
    containers = vars(collections.abc)
    _add_missing(collections, **{name: containers[name] for name in containers["__all__"]})
    _add_missing(base64, encodestring=base64.encodebytes, decodestring=base64.decodebytes)
    _add_missing(fractions, gcd=math.gcd)
    _add_missing(inspect, getargspec=lambda func: ArgSpec(*inspect.getfullargspec(func)[:4]))
    _add_missing(threading.Thread, isAlive=threading.Thread.is_alive)
    _add_missing(time, clock=time.process_time)


def _restore_yaml() -> None:
    import yaml

    class DataOnlyLoader(yaml.FullLoader):
        """It knows tuples and the script's own tags, but no tag that names an object of Python."""

        def construct_object(self, node: Any, deep: bool = False) -> Any:
            if node.tag.startswith("tag:yaml.org,2002:python/") and node.tag.count(":") > 2:
                problem = f"yaml.load without a Loader reads only data, and not {node.tag}"
                raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark)
            return super().construct_object(node, deep)

    def with_default_loader(load: Any) -> Any:
        return functools.wraps(load)(
            lambda stream, Loader=None: load(stream, Loader or DataOnlyLoader)
        )

    yaml.load, yaml.load_all = with_default_loader(yaml.load), with_default_loader(yaml.load_all)


def _restore_pillow() -> None:
    from PIL import Image, ImageDraw, ImageFont

    _add_missing(Image, ANTIALIAS=Image.LANCZOS, LINEAR=Image.BILINEAR, CUBIC=Image.BICUBIC)
    for font in ImageFont.ImageFont, ImageFont.FreeTypeFont:
        _add_missing(font, getsize=lambda font, text: font.getbbox(text)[2:])
    _add_missing(
        ImageDraw.ImageDraw,
        textsize=lambda draw, text, font=None: draw.textbbox((0, 0), text, font)[2:],
    )
