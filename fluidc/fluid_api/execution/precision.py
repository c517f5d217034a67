"""A precision that one program has, whatever the flags say."""

from collections.abc import Iterable, Sequence

from fluidc.fluid_api.programs.attachments import Attachment
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.layer_names import checked_layers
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


def options_for(program: Program, options: Options) -> Options:
    return options._replace(
        precision=_PRECISION.get(program) or options.precision,
        precision_exclude=_EXCLUDED.get(program) | options.precision_exclude,
    )
