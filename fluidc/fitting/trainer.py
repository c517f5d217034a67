"""The public training loop."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fluidc import distributed
from fluidc.data.readers import Reader
from fluidc.fitting.checks import check_count, check_reader, check_score_name
from fluidc.fitting.folder import read_run
from fluidc.fitting.loop import on_primary
from fluidc.fitting.run import Run
from fluidc.fitting.steps import Steps
from fluidc.graph.defaults import default_main_program, default_startup_program
from fluidc.graph.program import Program
from fluidc.graph.variable import Variable
from fluidc.io.folders import PathLike
from fluidc.layers.builder import check_variable
from fluidc.runtime.executor import Executor


class Trainer:
    """Trains the default program to minimize `loss`, in the global scope.

    Making one adds `optimizer` to the program and runs the startup program, so load any pretrained
    weights afterwards. A sample has an entry for each variable of `feed_list`, as in `DataFeeder`.

    `loss` and each variable in `metrics` is a `[1]` mean over a batch. Batches count by their
    number of samples, or by the `[1]` variable `weight`, such as a number of tokens. One update is
    made from every `accumulate` batches.
    """

    def __init__(
        self,
        loss: Variable,
        optimizer: Any,
        feed_list: Sequence[Variable | str],
        *,
        metrics: Mapping[str, Variable] | None = None,
        weight: Variable | None = None,
        accumulate: int = 1,
    ) -> None:
        check_count(accumulate, "accumulate")
        if not isinstance(metrics := {} if metrics is None else metrics, Mapping):
            raise TypeError(f"metrics must be a dict, but is a {type(metrics).__name__}")
        if "loss" in metrics:
            raise ValueError("metrics cannot have the name 'loss', which is the loss's own")
        self._scores = {"loss": loss, **metrics}
        for name, variable in self._scores.items():
            check_score_name(name)
            _check_one_number(variable, name)
        if weight is not None:
            _check_one_number(weight, "weight")
        if any(op.is_update for block in loss.block.program.blocks for op in block.ops):
            raise ValueError("the program already has an optimizer; Trainer calls minimize itself")
        self._accumulate = int(accumulate)
        self._steps = Steps(loss, optimizer, feed_list, weight, accumulate > 1)
        Executor().run(default_startup_program())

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
        maximize: bool = False,
        patience: int | None = None,
        folder: PathLike | None = None,
        resume: bool = False,
        tensorboard: bool = False,
        verbose: bool = True,
    ) -> list[dict[str, float]]:
        """Train for up to `epochs` passes over the batches of `train`; return each one's scores.

        They are `train_loss`, `valid_loss` and `valid_<metric>` on the batches of `valid`, and what
        `score()` returns. The epoch with the lowest `monitor`, or with `maximize` the highest, is
        the best, and the model is left at it. By default that is `valid_loss`, if there is one.
        Training stops after `patience` epochs without a new best.

        `folder` gets the last and the best checkpoint, a CSV log, and with `tensorboard` its
        events. `resume` continues the run in it, if there is one. Ctrl-C finishes the step, saves,
        and raises KeyboardInterrupt.
        """
        check_reader(train, "train")
        check_count(epochs, "epochs")
        known = ["train_loss"]
        if valid is not None:
            check_reader(valid, "valid")
            known += [f"valid_{name}" for name in self._scores]
            monitor = "valid_loss" if monitor is None else monitor
        if score is not None and not callable(score):
            raise TypeError(f"score must be a function, but is a {type(score).__name__}")
        if score is None and monitor not in (None, *known):
            raise ValueError(f"monitor must be one of {known}, but is {monitor!r}")
        if maximize and monitor in ("train_loss", "valid_loss"):
            raise ValueError(f"maximize would keep the worst {monitor}; give another monitor")
        if patience is not None:
            check_count(patience, "patience")
        if monitor is None and (maximize or patience):
            raise ValueError("patience and maximize need a score to follow; give valid or monitor")
        if folder is None and (resume or tensorboard):
            raise ValueError("resume and tensorboard need a folder, but folder is None")

        def validate() -> dict[str, float]:
            means = {} if valid is None else self.evaluate(valid)
            scores = {f"valid_{name}": value for name, value in means.items()}
            if score is not None:
                scores |= _checked_scores(score(), ["epoch", *known])
            # The ranks must agree on when to stop.
            return distributed.broadcast(scores)

        return Run(
            steps=self._steps,
            reader=train,
            validate=validate,
            epochs=epochs,
            accumulate=self._accumulate,
            monitor=monitor,
            maximize=bool(maximize),
            patience=patience,
            folder=None if folder is None else Path(folder),
            resume=resume,
            tensorboard=tensorboard,
            verbose=verbose,
        ).fit()

    def evaluate(self, reader: Reader) -> dict[str, float]:
        """`loss` and each metric over the reader's batches, in inference mode."""
        check_reader(reader, "reader")
        return self._steps.means(reader(), self._scores)

    def load(self, folder: PathLike, checkpoint: str = "best") -> None:
        """Set the model to the `"best"` or the `"last"` checkpoint that `fit` saved in `folder`."""
        if checkpoint not in ("best", "last"):
            raise ValueError(f"checkpoint must be 'best' or 'last', but is {checkpoint!r}")
        saved = on_primary(lambda: read_run(Path(folder), self._steps.program))
        state = saved.best if checkpoint == "best" else saved.last
        if state is None:
            raise ValueError(f"'{folder}' has no best epoch, since none was scored; load 'last'")
        state.restore()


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
            "reduce it with .mean() or .sum()"
        )


def _checked_scores(scores: Any, taken: list[str]) -> dict[str, float]:
    if not isinstance(scores, Mapping):
        raise TypeError(f"score must return a dict of numbers, but gave a {type(scores).__name__}")
    for name in scores:
        check_score_name(name)
        if name in taken:
            raise ValueError(f"score returned '{name}', a name that the Trainer itself uses")
    return {name: float(value) for name, value in scores.items()}
