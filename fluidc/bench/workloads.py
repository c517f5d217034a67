"""What `fluidc bench` times: a product, single recurrent layers and whole models."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fluidc as fluid
from fluidc.bench.models import model_step
from fluidc.bench.sizes import CYCLE, WHOLE_MODELS, Sizes, reals, whole_flops
from fluidc.fluid_api import layers

Step = Callable[[], object]


class Workload(NamedTuple):
    name: str
    sizes: str
    flops: float | None
    new_step: Callable[[], Step]
    # Batches of other lengths take other times, so this many steps are timed together.
    cycle: int = 1
    is_whole_training: bool = False


def chosen(names: Sequence[str] | None, batch_factor: int) -> list[Workload]:
    """By default all but the inference models, which are too small for many threads."""
    # Enough sequences for each of a server's cores to get several, and one case with too few.
    single = [
        _product(4096 * batch_factor, 1024),
        _recurrence("gru", "infer", 256 * batch_factor, 32, 128),
        _recurrence("gru", "train", 256 * batch_factor, 32, 128),
        _recurrence("lstm", "infer", 256 * batch_factor, 32, 256),
        _recurrence("lstm", "train", 256 * batch_factor, 32, 256),
        _recurrence("gru", "train", 16 * batch_factor, 32, 512),
    ]
    whole = [_whole(s._replace(batch=s.batch * batch_factor)) for s in WHOLE_MODELS.values()]
    if not names:
        return single + [workload for workload in whole if workload.is_whole_training]
    known = dict.fromkeys(workload.name for workload in single + whole)
    for name in names:
        if name not in known:
            raise ValueError(f"there is no workload {name!r}; choose from {', '.join(known)}")
    return [workload for workload in single + whole if workload.name in names]


def _whole(s: Sizes) -> Workload:
    return Workload(
        s.model,
        f"batch {s.batch}",
        whole_flops(s),
        lambda: model_step(s),
        cycle=CYCLE if s.longest else 1,
        is_whole_training=s.model.endswith("_train"),
    )


def _product(rows: int, width: int) -> Workload:
    """Rows times a square weight."""

    def new_step() -> Step:
        return _step_of(lambda x: layers.fc(x, width, bias_attr=False), rows, width)

    return Workload("product", f"{rows}x{width}x{width}", 2 * rows * width**2, new_step)


def _recurrence(cell: str, mode: str, batch: int, steps: int, width: int) -> Workload:
    """One layer, whose input is as wide as its state. Training includes Adam."""

    def build(x: Any) -> Any:
        result, _ = layers.rnn(
            layers.GRUCell(width) if cell == "gru" else layers.LSTMCell(width), x
        )
        if mode == "train":
            result = layers.mean(layers.square(layers.reduce_mean(result, dim=1) - 0.5))
            fluid.optimizer.Adam(1e-3).minimize(result)
        return result

    # Two products forward; backward, two for the weights and one for the state.
    products = {"gru": 3, "lstm": 4}[cell] * (5 if mode == "train" else 2)
    return Workload(
        f"{cell}_{mode}",
        f"{batch}x{steps}x{width}",
        products * 2 * batch * steps * width**2,
        lambda: _step_of(build, batch, steps, width),
    )


def _step_of(build: Callable[[Any], Any], *shape: int) -> Step:
    """`build` takes an input of that shape, and returns what to fetch."""
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        result = build(fluid.data("x", [-1, *shape[1:]]))
    executor, feed = fluid.Executor(), {"x": reals(0, *shape)}
    executor.run(startup, scope=scope)
    return lambda: executor.run(main, feed, [result], scope=scope)
