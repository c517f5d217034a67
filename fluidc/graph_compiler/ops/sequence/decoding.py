"""What `dynamic_decode` does at each step. Beams are the second axis of `[batch, beams, ...]`."""

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import axes
from fluidc.graph_compiler.ops.algebra.checked import INT64, arithmetic, exact_limit, sampled, taken
from fluidc.graph_compiler.ops.algebra.moves import checked_indices
from fluidc.graph_compiler.ops.algebra.pointwise import add, both, either, equal, where
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.row_ops import ONE_A_LINE, Grid, RowUse, make
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.registry import Reach, Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import one_integer_each
from fluidc.graph_compiler.ops.tensor.random_tensors import sampling_id
from fluidc.graph_compiler.ops.values import Array, Shape, describe
from fluidc.runtime import arrays, beams, tables
from fluidc.runtime.keys import key_for, mix


def _rows_of_beams(parents: Array) -> Array:
    """Each parent's position among the beams of the whole batch."""
    batch, count = parents.shape
    return arrays.positions(batch)[:, None] * count + checked_indices(parents, count, "parent")


def _beams_as_rows(x: Array) -> Array:
    return arrays.reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _step_specs(logits: Spec, log_probs: Spec) -> list[Spec]:
    if len(logits.shape) != 3:
        raise ValueError("the logits must be [batch, beam_size, vocabulary]")
    dtypes = logits.dtype, "int64", "int64", "bool", "int64"
    return [Spec(log_probs.shape, dtype) for dtype in dtypes]


@operator(
    "beam_step",
    "Logits LogProbs Finished Lengths Penalties?",
    "Scores Tokens Parents NewFinished NewLengths",
    infer=_step_specs,
    native=True,
)
def beam_step(
    logits: Array,
    log_probs: Array,
    finished: Array,
    lengths: Array,
    penalties: Array | None,
    *,
    end_token: int,
) -> tuple[Array, ...]:
    """Extend each beam by each token, and keep the likeliest. See `beams.step`.

    The continuations of a beam rank by their log-probabilities divided by its penalty.
    """
    row_ops = axes.log_softmax(logits)
    if penalties is None:
        return beams.step(row_ops, log_probs, finished, lengths, end_token)
    if (penalties.shape, penalties.dtype) != (logits.shape[:2], logits.dtype):
        raise ValueError(f"expected a penalty for each beam, but got {describe(penalties)}")
    scores, tokens, parents, *others = beams.step(
        *_penalized(row_ops, log_probs, penalties), finished, lengths, end_token
    )
    earlier = (gather_beams(x, parents) for x in (log_probs, penalties, finished))
    return _without_penalty(scores, equal(tokens, end_token), *earlier), tokens, parents, *others


def _penalized(row_ops: Tensor, log_probs: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    factors = 1 / penalties
    return row_ops * factors.reshape((*factors.shape, 1)), log_probs * factors


def _without_penalty(
    scores: Tensor, is_end: Tensor, log_probs: Tensor, penalties: Tensor, finished: Tensor
) -> Tensor:
    """The last three are the parents'. A beam that repeats its end is not even rounded anew."""
    return where(both(finished, is_end), log_probs, scores * penalties)


@beam_step.gradient("Logits LogProbs")
def beam_step_grad(
    logits: Array, finished: Array, tokens: Array, parents: Array, d_scores: Array
) -> tuple[Array, Array]:
    places = _rows_of_beams(parents) * logits.shape[2] + tokens
    d_steps = tables.sum_rows(places, d_scores, logits.size).reshape(logits.shape)
    d_log_probs = axes.line_total(d_steps)
    d_logits = d_steps - axes.softmax(logits) * d_log_probs
    return where(finished[..., None], logits.dtype.type(0), d_logits), d_log_probs[..., 0]


@beam_step.row_rule(any_dtype=True, reach=Reach.CHECKED)
def beam_step_rows(
    logits: Term,
    log_probs: Term,
    finished: Term,
    lengths: Term,
    penalties: Term | None,
    *,
    end_token: int,
) -> tuple[Term, ...]:
    region = logits.region
    planes, shape = logits.around(1)[0], log_probs.shape
    dtypes = [term.dtype for term in (logits, log_probs, finished, lengths)]
    if dtypes != [region.dtype, region.dtype, bool, INT64] or logits.ndim != 3:
        raise NoCompiledForm("its inputs are not those of a beam search")
    words = logits.shape[2]
    if not logits.shape[:2] == shape == finished.shape == lengths.shape:
        raise NoCompiledForm("its inputs differ in shape")
    if not 0 <= end_token < words <= exact_limit(region.dtype):
        raise NoCompiledForm("end_token is not in the vocabulary")
    row_ops, totals = axes.log_softmax(logits), log_probs
    if penalties is not None:
        if (penalties.shape, penalties.dtype) != (shape, region.dtype):
            raise NoCompiledForm("it needs a penalty for each beam")
        row_ops, totals = _penalized(row_ops, totals, penalties)
    inputs = [RowUse(row_ops.row), RowUse(totals.row, ONE_A_LINE), RowUse(finished.row, ONE_A_LINE)]
    grid, scalars = Grid(planes, shape[1], words), (end_token, beams.IMPOSSIBLE)
    rows = make("choose_beams", grid, inputs, scalars, outputs=[ONE_A_LINE] * 3).writes
    scores, tokens, parents = log_probs.like(rows[0]), *map(lengths.like, rows[1:])
    had_finished = gather_beams_rows(finished, parents)
    grown = equal(had_finished, 0).seen_as(INT64)
    lengths = arithmetic(add, gather_beams_rows(lengths, parents), grown)
    is_end = equal(tokens, end_token)
    if penalties is not None:
        earlier = (gather_beams_rows(x, parents) for x in (log_probs, penalties, finished))
        scores = _without_penalty(scores, is_end, *earlier)
    return scores, tokens, parents, either(had_finished, is_end), lengths


@operator("gather_beams", "X Parents", native=True)
def gather_beams(x: Array, parents: Array) -> Array:
    """`out[i, k] = x[i, parents[i, k]]`."""
    if parents.shape != x.shape[:2] or parents.ndim != 2 or parents.dtype.kind != "i":
        raise ValueError(f"expected a parent for each beam of X, but got {describe(parents)}")
    return tables.take_rows(_beams_as_rows(x), _rows_of_beams(parents))


@gather_beams.gradient("X")
def gather_beams_grad(parents: Array, d_out: Array) -> Array:
    return tables.add_up_rows(_rows_of_beams(parents), d_out, parents.size).reshape(d_out.shape)


@gather_beams.row_rule(any_dtype=True, reach=Reach.CHECKED)
def gather_beams_rows(x: Term, parents: Term) -> Term:
    if parents.shape != x.shape[:2] or parents.ndim != 2:
        raise NoCompiledForm("it needs a parent for each beam")
    return taken(x, 1, parents, x.shape)


def _tiled_spec(x: Spec, *, beam_size: int) -> Spec:
    return Spec((max(x.shape[0] * beam_size, -1), *x.shape[1:]))


@operator("tile_beams", infer=_tiled_spec, native=True)
def tile_beams(x: Array, *, beam_size: int) -> Array:
    tiled = arrays.empty((x.shape[0], beam_size, *x.shape[1:]), x.dtype)
    return _beams_as_rows(arrays.copy_into(tiled, x[:, None]))


@tile_beams.gradient("X")
def tile_beams_grad(x_shape: Shape, d_out: Array, *, beam_size: int) -> Array:
    return axes.total(d_out.reshape((x_shape[0], beam_size, *x_shape[1:])), (1,)).reshape(x_shape)


def _tree_spec(ids: Spec, parents: Spec) -> Spec:
    is_alike = len(ids.shape) == len(parents.shape) == 3 and all(
        a == b or -1 in (a, b) for a, b in zip(ids.shape, parents.shape, strict=True)
    )
    if not is_alike:
        raise ValueError("ids and parents must have one shape, [time, batch, beam_size]")
    return Spec(ids.shape)


@operator("gather_tree", "Ids Parents", infer=_tree_spec, native=True)
def gather_tree(ids: Array, parents: Array) -> Array:
    return beams.trace_back(ids, parents)


def _leading(finished: Tensor, like: Tensor) -> Tensor:
    """`finished`, shaped to broadcast over the trailing axes of `like`."""
    return finished.reshape(finished.shape + (1,) * (like.ndim - finished.ndim))


@operator("freeze_finished", "New Old Finished", native=True)
def freeze_finished(new: Array, old: Array, finished: Array, *, is_padding: bool = False) -> Array:
    """With `is_padding`, Old is one number that has no gradient."""
    if (old.shape, old.dtype) != ((1,) if is_padding else new.shape, new.dtype):
        raise ValueError(f"a state changed from {describe(old)} to {describe(new)}")
    return where(_leading(finished, new), old, new)


@freeze_finished.gradient("New Old")
def freeze_finished_grad(finished: Array, d_out: Array) -> tuple[Array, Array]:
    mask, zero = _leading(finished, d_out), d_out.dtype.type(0)
    return where(mask, zero, d_out), where(mask, d_out, zero)


@freeze_finished.row_rule(any_dtype=True)
def freeze_finished_rows(new: Term, old: Term, finished: Term, *, is_padding: bool) -> Term:
    if (old.shape, old.dtype) != ((1,) if is_padding else new.shape, new.dtype):
        raise NoCompiledForm("a state changes its shape or its dtype")
    return where(_leading(finished, new), old, new).seen_as(new.dtype)


@operator("seeded_sampling_id", "X Time", infer=lambda x: Spec(x.shape[:1], "int64"))
def seeded_sampling_id(x: Array, time: Array, *, seed: int) -> Array:
    """`sampling_id` with a seed would draw the same numbers at every step; these vary with Time."""
    return sampling_id(x, mix(key_for(0, seed), one_integer_each(time, 1, "Time").item()))


@seeded_sampling_id.row_rule(any_dtype=True, reach=Reach.CHECKED)
def seeded_sampling_id_rows(x: Term, time: Term, *, seed: int) -> Term:
    if x.dtype != x.region.dtype or time.dtype.kind != "i" or time.shape != (1,):
        raise NoCompiledForm("it needs probabilities, and one integer as the time")
    return sampled(x, 0.0, 1.0, seed, 0, time)
