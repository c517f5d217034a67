"""The public training loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from fluidc.fluid_api.data.readers import Reader
from fluidc.fluid_api.execution.precision import precision_unless_refused
from fluidc.fluid_api.io.folders import PathLike
from fluidc.fluid_api.layers.builder import check_variable
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.trainer.checks import check_count, check_flag, check_reader, check_score_name
from fluidc.trainer.folder import Settings, read_checkpoint
from fluidc.trainer.guards import on_primary
from fluidc.trainer.loaders import reader_of_samples
from fluidc.trainer.padding import PaddingFeeder
from fluidc.trainer.run import Run
from fluidc.trainer.steps import Steps
from fluidc.trainer.task import Task

_LOSSES = ("train_loss", "valid_loss")


class Trainer:
    """Trains the default program to minimize `loss`, in the global scope.

    Making one adds the optimizer to the program, and initializes the variables that have no value.
    Weights that were loaded or set stay as they are.

    Args:
        loss: A `[1]` variable, usually a mean over the batch.
        optimizer: An optimizer whose `minimize` has not been called.
        feed_list: The input variables, or their names. A sample has an entry for each.
        lengths: For padded inputs, `[batch, time, ...]`, a dict from each to the `[batch]` input
            that gets its lengths. The samples' sequences are then padded with zeros at their ends.
        metrics: `[1]` variables to report on validation data, by name.
        weight: A `[1]` variable that counts what the loss is the mean of, such as tokens. It is
            needed only where the program does not show that by its sums and means.
        accumulate: How many batches make one update, which equals that of one large batch.
        warm_start: What to do with weights that another Trainer has trained under the same names:
            True trains on from them, and by default they are refused. False initializes all.
        outputs: What `fluidc quantize` and `export` make the model in `fit`'s folder compute. By
            default it is what the loss compares with the labels.
        precision: `"bfloat16"` or `"float32"`, for the products of the program and of
            `test_program`. By default as `FLAGS_precision` says.
        precision_exclude: The layers or parameters, as in `fc_0`, whose products stay in float32.
    """

    def __init__(
        self,
        loss: Variable,
        optimizer: Any,
        feed_list: Sequence[Variable | str],
        *,
        lengths: Mapping[Any, Variable | str] | None = None,
        metrics: Mapping[str, Variable] | None = None,
        weight: Variable | None = None,
        accumulate: int = 1,
        warm_start: bool | None = None,
        outputs: Sequence[Variable] = (),
        precision: str | None = None,
        precision_exclude: str | Iterable[str] = (),
    ) -> None:
        check_count(accumulate, "accumulate")
        if warm_start is not None:
            check_flag(warm_start, "warm_start")
            warm_start = bool(warm_start)
        if not isinstance(metrics := {} if metrics is None else metrics, Mapping):
            raise TypeError(f"metrics must be a dict, but is a {type(metrics).__name__}")
        if "loss" in metrics:
            raise ValueError("metrics cannot have the name 'loss', which is the loss's own")
        if not isinstance(feed_list, list | tuple):
            raise TypeError(
                f"feed_list must be a list of variables, but is a {type(feed_list).__name__}"
            )
        if not isinstance(lengths := {} if lengths is None else lengths, Mapping):
            raise TypeError(
                f"lengths must be a dict, as {{x: x_lengths}}, but is a {type(lengths).__name__}"
            )
        self._scores = {"loss": loss, **metrics}
        for name, variable in self._scores.items():
            check_score_name(name)
            _check_one_number(variable, name)
        if weight is not None:
            _check_one_number(weight, "weight")
        if any(op.is_update for block in loss.block.program.blocks for op in block.ops):
            raise ValueError("the program already has an optimizer; Trainer calls minimize itself")
        feeder = PaddingFeeder(feed_list, lengths)
        if not isinstance(outputs, list | tuple):
            raise TypeError(
                f"outputs must be a list of variables, but is a {type(outputs).__name__}"
            )
        for output in outputs:
            check_variable(output, "outputs", "Trainer")
        self._outputs = [output.name for output in outputs]
        self._accumulate = int(accumulate)
        with precision_unless_refused(loss.block.program, precision, precision_exclude):
            self._steps = Steps(self._scores, optimizer, feeder, weight, accumulate > 1, warm_start)
        self._task = self._task_for(self._steps)

    def _task_for(self, steps: Steps) -> Task:
        """A ready-made model overrides this."""
        return Task(steps, self._scores["loss"].name, self._outputs)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a Trainer cannot be pickled or copied, since the weights are in the scope. Give fit a "
            "folder, or save trainer.test_program with fluid.io.save_inference_model"
        )

    @property
    def test_program(self) -> Program:
        """The model in inference mode, to run, save or stream."""
        return self._steps.test_program

    def fit(
        self,
        train: Reader,
        epochs: int,
        *,
        valid: Reader | None = None,
        score: Callable[[], Mapping[str, float]] | None = None,
        monitor: str | None = None,
        maximize: bool | None = None,
        patience: int | None = None,
        folder: PathLike | None = None,
        resume: bool = False,
        tensorboard: bool = False,
        verbose: bool = True,
    ) -> list[dict[str, float]]:
        """Train, and leave the model at its best epoch, or without a `monitor` at the last.

        Ctrl-C finishes the step, saves, and raises `KeyboardInterrupt`.

        Args:
            train: A reader: a function that returns one pass of batches, each a list of samples
                or a feed. A `DataLoader` is one too.
            epochs: The most passes over `train`, those of a resumed run included.
            valid: A reader to evaluate on after each epoch.
            score: A function without arguments that returns more scores after each epoch, by name.
            monitor: The score that picks the best epoch. With `valid`, the default is `valid_loss`.
            maximize: Whether a higher `monitor` is better. Any but the two losses needs it.
            patience: Stop after this many epochs without a new best.
            folder: Where the last and the best checkpoint and a CSV log go.
            resume: Continue the run in `folder`, if there is one.
            tensorboard: Also write TensorBoard's events to `folder`.
            verbose: Show a progress bar, and a line for each epoch.

        Returns:
            For each epoch, a dict of `train_loss`, `valid_loss`, `valid_<metric>` for each metric,
            and what `score` gave.

        Raises:
            FileExistsError: `folder` holds a run, and `resume` is not set.
            ValueError: The run to resume had other data, another model or other settings.
            FloatingPointError: The loss or a parameter is not finite, and that state is not saved.
                Or `monitor` was NaN in every epoch.
        """
        train = self._reader(train, "train")
        check_count(epochs, "epochs")
        check_flag(resume, "resume")
        check_flag(tensorboard, "tensorboard")
        known = ["train_loss"]
        if valid is not None:
            valid = self._reader(valid, "valid")
            known += [f"valid_{name}" for name in self._scores]
            monitor = "valid_loss" if monitor is None else monitor
        if score is not None and not callable(score):
            raise TypeError(f"score must be a function, but is a {type(score).__name__}")
        if score is None and monitor not in (None, *known):
            raise ValueError(f"monitor must be one of {known}, but is {monitor!r}")
        if maximize is not None:
            check_flag(maximize, "maximize")
        elif monitor not in (None, *_LOSSES):
            raise ValueError(
                f"monitor={monitor!r} needs maximize=True if higher is better, or maximize=False"
            )
        if maximize and monitor in _LOSSES:
            raise ValueError(f"maximize would keep the worst {monitor}; give another monitor")
        if patience is not None:
            check_count(patience, "patience")
        if monitor is None and (maximize or patience):
            raise ValueError("patience and maximize need a score to follow; give valid or monitor")
        if folder is None and (resume or tensorboard):
            raise ValueError("resume and tensorboard need a folder, but folder is None")

        return Run(
            steps=self._steps,
            task=self._task,
            train=train,
            valid=valid,
            score=None if score is None else lambda: _checked_scores(score(), ["epoch", *known]),
            epochs=epochs,
            settings=Settings(self._accumulate, monitor, bool(maximize)),
            patience=patience,
            folder=None if folder is None else Path(folder),
            resume=resume,
            tensorboard=tensorboard,
            verbose=verbose,
        ).fit()

    def evaluate(self, reader: Reader) -> dict[str, float]:
        """Score the model in inference mode, as if all batches were one. Nothing is changed.

        Args:
            reader: A function that returns one pass of batches, or a `DataLoader`.

        Returns:
            A dict of `loss` and each metric.
        """
        return self._steps.evaluate(self._reader(reader, "reader"))

    def _reader(self, reader: Reader, name: str) -> Reader:
        check_reader(reader, name)
        return reader_of_samples(reader, self._steps.feeder.names)

    def load(self, folder: PathLike, checkpoint: str = "best") -> None:
        """Load the weights and the optimizer's state of a run. The learning rate stays as it is.

        Args:
            folder: Where `fit` saved a run of the same model and kind of optimizer.
            checkpoint: `"best"` or `"last"`.
        """
        if checkpoint not in ("best", "last"):
            raise ValueError(f"checkpoint must be 'best' or 'last', but is {checkpoint!r}")
        state = on_primary(lambda: read_checkpoint(Path(folder), self._steps.program, checkpoint))
        self._steps.without_rate(state).restore()
        self._steps.starter.note_trained()


def _check_one_number(variable: Variable, name: str) -> None:
    check_variable(variable, name, "Trainer")
    if variable.block.program is not default_main_program():
        raise ValueError(
            f"{name} ('{variable.name}') is not in the default program; make the Trainer under "
            "the model's program_guard"
        )
    if variable.shape != (1,):
        raise ValueError(
            f"{name} must have shape [1], but '{variable.name}' has {list(variable.shape)}; "
            "reduce it with .mean()"
        )


def _checked_scores(scores: Any, taken: list[str]) -> dict[str, float]:
    if not isinstance(scores, Mapping):
        raise TypeError(f"score must return a dict of numbers, but gave a {type(scores).__name__}")
    for name in scores:
        check_score_name(name)
        if name in taken:
            raise ValueError(f"score returned '{name}', a name that the Trainer itself uses")
    return {name: _one_number(value, name) for name, value in scores.items()}


def _one_number(value: Any, name: str) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"score must give one number for '{name}', but gave {value!r}")
    return float(array.item())
