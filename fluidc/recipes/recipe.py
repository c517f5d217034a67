"""What a recipe consists of: a model, and a corpus that trains and scores it."""

import argparse
import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np

import fluidc as fluid
from fluidc import distributed, layers
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.folders import Files
from fluidc.fluid_api.io.inference import model_files

Array = np.ndarray[Any, Any]
Feed = dict[str, Any]
Settings = dict[str, Any]
Vocabulary = dict[str, list[str]]

WEIGHTS_FOLDER = "weights"
# A target that costs nothing.
PADDING = -100


def weight(name: str, initializer: Any = None) -> fluid.ParamAttr:
    """A parameter whose file, in the inference model, is in the folder of weights."""
    return fluid.ParamAttr(f"{WEIGHTS_FOLDER}/{name}", initializer)


def dense(x: fluid.Variable, size: int, name: str) -> fluid.Variable:
    """An affine map of the last axis."""
    return layers.fc(x, size, len(x.shape) - 1, weight(name), weight(f"{name}_bias"))


def dropout(x: fluid.Variable, probability: float) -> fluid.Variable:
    return layers.dropout(x, probability, dropout_implementation="upscale_in_train")


def cross_entropy(logits: fluid.Variable, targets: fluid.Variable) -> fluid.Variable:
    costs = layers.softmax_with_cross_entropy(logits, targets, ignore_index=PADDING)
    return cast(fluid.Variable, costs)


def _gradient_only(x: fluid.Variable) -> fluid.Variable:
    """Zero, with the gradient of `x`."""
    fixed = layers.assign(x)
    fixed.stop_gradient = True
    return x - fixed


def own_share(items: Any) -> Any:
    """This rank's part of a list or an array that all ranks have. It may be empty."""
    return items[distributed.rank() :: distributed.world_size()]


@dataclass
class CommonSettings:
    """What every recipe has options for. Each gives `hidden` and `lr` defaults of its own."""

    hidden: int
    # At the schedule's peak.
    lr: float
    # 0 leaves it to the corpus.
    batch_size: int = 0
    seed: int = 0


def steps_for(samples: int, settings: Settings) -> int:
    """The steps of an epoch. By default a batch has 32 samples, or fewer in a small corpus."""
    batch_size: int = settings["batch_size"] or min(max(samples // 100, 4), 32)
    return math.ceil(samples / batch_size)


class Network(NamedTuple):
    inputs: list[str]
    outputs: list[fluid.Variable]
    # Negative log-likelihoods, whose sum over a batch is minimized.
    costs: fluid.Variable
    # A batch's total for another task, which is minimized too but is no part of the reported loss.
    side_cost: fluid.Variable | None = None


class Model(ABC):
    """A network. Its variables live in `scope`, or in the global one."""

    # Dataclasses whose fields are the keys of the two. The first has the defaults.
    settings_type: ClassVar[type[Any]]
    vocabulary_type: ClassVar[type[Any]]
    # What messages call it, such as "a tagger".
    noun: ClassVar[str]
    # Settings that a resumed run may change, since the data's digest shows what they give.
    reading_options: ClassVar[tuple[str, ...]] = ()
    scope: fluid.Scope | None = None
    # What predicting fetches beside the network's outputs.
    inner_values: Sequence[fluid.Variable] = ()
    # Takes the place of `infer`, in a model that was loaded from an ONNX file.
    other_runtime: Callable[[Feed, Sequence[fluid.Variable]], list[Array]] | None = None

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        self.settings, self.vocabulary = settings, vocabulary
        self._executor = fluid.Executor()
        self.program, self.startup = fluid.Program(), fluid.Program()
        # To a program, a seed of 0 means none.
        self.program.random_seed = self.startup.random_seed = settings["seed"] + 1
        with fluid.program_guard(self.program, self.startup), fluid.unique_name.guard():
            self.network = self.build()
        self._inference = self.program.clone(for_test=True)

    @abstractmethod
    def build(self) -> Network:
        """Add the layers to the default program."""

    def total_cost(self) -> fluid.Variable:
        """Add to the default program what a batch minimizes."""
        total = layers.reduce_sum(self.network.costs)
        side_cost = self.network.side_cost
        return total if side_cost is None else total + _gradient_only(side_cost)

    def set_pretrained_weights(self) -> None:  # noqa: B027
        """In the global scope. Most models have none."""

    def inference_programs(self) -> list[fluid.Program]:
        """All that predict with the weights."""
        return [self._inference]

    def infer(self, feed: Feed, fetches: Sequence[fluid.Variable]) -> list[Array]:
        if self.other_runtime is not None:
            return self.other_runtime(feed, fetches)
        results = self._executor.run(
            self._inference, feed, fetches, scope=self.scope, return_numpy=False
        )
        return [np.array(result) for result in results]

    def inference_files(
        self, more_outputs: Sequence[fluid.Variable] = ()
    ) -> dict[str, Writer | None]:
        """The inference model, with the weights of the global scope."""
        outputs = [*self.network.outputs, *more_outputs]
        with fluid.unique_name.guard():
            return model_files(self.network.inputs, outputs, self._inference)[0]


ModelType = TypeVar("ModelType", bound=Model)


class Batch(NamedTuple):
    """This rank's share of one step's data, and the tokens in it."""

    feed: Feed
    tokens: int


class Corpus(ABC, Generic[ModelType]):
    """Training and held-out data. Batches depend on the seed and the step, and on nothing else."""

    model_type: type[ModelType]
    unit: ClassVar[str]
    loss_unit: ClassVar[str] = "nats per token"
    usual_epochs: ClassVar[int]
    # Whether training ends with the best epoch, unless an option says otherwise.
    keeps_best: ClassVar[bool] = True

    digest: str
    summary: str
    vocabulary: Vocabulary
    steps_per_epoch: int
    tokens_per_epoch: int
    # The score that picks the best epoch.
    monitor: str
    is_higher_better: ClassVar[bool]

    @abstractmethod
    def __init__(self, args: argparse.Namespace, settings: Settings) -> None:
        """Read and check the command line's files, and fill in what `settings` leave to them."""

    @abstractmethod
    def plan(self, random: np.random.Generator) -> list[Array]:
        """The samples of each step of one epoch."""

    @abstractmethod
    def batch(self, samples: Array, random: np.random.Generator) -> Batch:
        """One step's data."""

    @abstractmethod
    def evaluate(self, model: ModelType) -> dict[str, float]:
        """Scores on the held-out data. Every rank must call this."""

    def more_files(self) -> Files:
        """What else goes into the folder."""
        return {}

    def showcase(self, model: ModelType) -> str:
        """What to print when training has ended."""
        return ""

    def default_epochs(self) -> int:
        """More than usual for a small corpus, which would otherwise get too few steps."""
        return max(self.usual_epochs, min(math.ceil(300 / self.steps_per_epoch), 40))


def digest_of(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()
