"""What programs tell Paddle's inference engine. None of it changes a result here."""

import enum
from collections.abc import Iterable


class Precision(enum.IntEnum):
    """The precisions of TensorRT, which is refused."""

    Float32 = 0
    Int8 = 1
    Half = 2


class PaddlePlace(enum.IntEnum):
    UNK = -1
    CPU = 0
    GPU = 1


class PaddlePassBuilder:
    """A list of names of Paddle's passes. fluidc runs its own, whatever the list holds."""

    def __init__(self, passes: Iterable[str] = ()) -> None:
        self._passes = list(passes)
        self._analysis_passes: list[str] = []

    def set_passes(self, passes: Iterable[str]) -> None:
        self._passes = list(passes)

    def append_pass(self, name: str) -> None:
        self._passes.append(name)

    def insert_pass(self, index: int, name: str) -> None:
        self._passes.insert(index, name)

    def delete_pass(self, name: str) -> None:
        self._passes = [other for other in self._passes if other != name]

    def append_analysis_pass(self, name: str) -> None:
        self._analysis_passes.append(name)

    def all_passes(self) -> list[str]:
        return list(self._passes)

    def analysis_passes(self) -> list[str]:
        return list(self._analysis_passes)

    def debug_string(self) -> str:
        return "".join(f"{name}\n" for name in self._passes)

    def use_gpu(self) -> bool:
        return False

    def _ignore(self) -> None:
        pass

    turn_on_debug = enable_cudnn = enable_mkldnn = enable_mkldnn_quantizer = _ignore
