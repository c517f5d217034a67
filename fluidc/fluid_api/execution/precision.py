"""A precision that one program has, whatever the flags say."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from fluidc.fluid_api.programs.attachments import Attachment
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.layer_names import checked_layers, is_of_layer
from fluidc.graph_compiler.options import FOR_TRAINING, Options, check_precision

_PRECISION: Attachment[str | None] = Attachment("precision", None)
_EXCLUDED: Attachment[frozenset[str]] = Attachment("precision_exclude", frozenset())


def set_precision(
    program: Program,
    precision: str | None,
    exclude: str | Iterable[str] = (),
    choices: Sequence[str] = FOR_TRAINING,
) -> None:
    """For the plans that are made from now on, also of its clones. None leaves it as it is."""
    variables = [*program.all_parameters(), *program.list_vars()]
    excluded = checked_layers(exclude, [v.name for v in variables], "precision_exclude")
    if precision is not None:
        check_precision(precision, "precision", choices)
        _PRECISION.set(program, precision)
    if excluded:
        _EXCLUDED.set(program, _EXCLUDED.get(program) | excluded)


@contextlib.contextmanager
def precision_unless_refused(
    program: Program, precision: str | None, exclude: str | Iterable[str]
) -> Iterator[None]:
    """`set_precision`, which is undone if the block raises."""
    earlier = _PRECISION.get(program), _EXCLUDED.get(program)
    set_precision(program, precision, exclude)
    try:
        yield
    except BaseException:
        _PRECISION.set(program, earlier[0])
        _EXCLUDED.set(program, earlier[1])
        raise


def with_their_weights(program: Program, layers: frozenset[str]) -> frozenset[str]:
    """A weight may have a name of its own. Its layer's is then only on what follows the product."""
    if not layers:
        return layers
    found, stored = set(layers), {v.name for v in program.list_vars() if v.persistable}
    for block in program.blocks:
        results: set[str] = set()
        for op in reversed(block.ops):
            if op.type in ("elementwise_add", "lstm_unit"):
                names = [*stored.intersection(op.input("Y")), *op.output_arg_names]
                if any(name in results or is_of_layer(name, layers) for name in names):
                    results.update(op.input("X"))
            elif op.type in ("mul", "matmul") and not results.isdisjoint(op.output("Out")):
                found |= stored.intersection(op.input("Y"))
    return frozenset(found)


def options_for(program: Program, options: Options) -> Options:
    excluded = _EXCLUDED.get(program) | options.precision_exclude
    return options._replace(
        precision=_PRECISION.get(program) or options.precision,
        precision_exclude=with_their_weights(program, excluded),
    )
