"""What runs need to know of a program beyond its operators."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.attachments import Attachment


class Loader(Protocol):
    """Feeds some of a program's inputs in each run."""

    @property
    def drops_last(self) -> bool:
        """Whether last batches that are too few for the places are left out."""

    def next_feed(self, fed: Mapping[str, object]) -> Mapping[str, LoDTensor]:
        """The next batch, or nothing if `fed` already has it all. Raises EOFException."""


LOADERS: Attachment[Sequence[Loader]] = Attachment("loaders", ())
# In data-parallel training, each rank draws other numbers from the one seed.
RANK = Attachment("rank", 0)
