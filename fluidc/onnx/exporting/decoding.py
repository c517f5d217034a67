"""ONNX forms of CRF decoding and of the steps of beam search."""

from fluidc._kernels.beams import IMPOSSIBLE
from fluidc.graph_compiler.dtypes import VarType
from fluidc.onnx.exporting.along_axes import largest, log_softmax
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.repetition import Step, counted_back, repeat
from fluidc.onnx.exporting.sequences import sequences_in
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require


def _viterbi(g: Graph, emission: Tensor, weights: Tensor, lengths: str) -> str:
    """The best tags, `[batch, time]`. Of equals the lowest wins, from the last token back."""
    first, last = (g.gather(weights.name, g.constant(row)) for row in (0, 1))
    # A loop of no steps would leave its outputs without a shape.
    steps = g.nonempty(emission.name, 3, emission.dtype, [1])
    moves, count = g.slice(weights.name, 0, 2), g.size(steps, 1)
    moves_into, ends = g.swap(moves, 2), g.unsqueeze(g("Sub", lengths, g.constant(1)), [1])
    form = Tensor("", (-1, weights.shape[1]), emission.dtype)

    def for_each_row(row: str) -> list[Tensor]:
        return [form.like(g("Expand", row, g.join(g.sizes(emission.name, 0, 1), [1])))]

    def forward(time: str, arrivals: list[Tensor]) -> Step:
        score = g("Add", arrivals[0].name, g.gather(steps, time, 1))
        best = g("ReduceMax", g("Add", g.unsqueeze(score, [2]), moves), axes=[1], keepdims=0)
        return Step([form.like(best)], [form.like(score)])

    _, (scores,) = repeat(g, for_each_row(first), forward, count)

    def backward(number: str, departures: list[Tensor]) -> Step:
        time = counted_back(g, number, count)
        onward = g("Where", g("Less", time, ends), departures[0].name, last)
        tags = g("ArgMax", g("Add", g.gather(scores.name, time), onward), axis=1, keepdims=0)
        return Step([form.like(g.gather(moves_into, tags))], [Tensor(tags, (-1,), VarType.INT64)])

    _, (tags,) = repeat(g, for_each_row(last), backward, count)
    return g.slice(g.swap(g.flip(tags.name, 0), 2), 1, 0, g.sizes(emission.name, 1, 2))


@converts("crf_decoding", "Emission* Transition Label* Length")
def crf_decoding(g: Graph, call: Call) -> str:
    emission, given = call("Emission"), call.optional("Length")
    require(emission.rank == 3, "its emissions are not [batch, time, tags]")
    if given:
        lengths = g.checked_lengths(given.name, emission.name)
    else:
        lengths = sequences_in(call, "Emission").lengths
    path = _viterbi(g, emission, call("Transition"), lengths)
    if label := call.optional("Label"):
        require(label.lod_level == emission.lod_level, "it mixes rows and sequences")
        wanted = g.reshape(g.cast(label.name, VarType.INT64), g("Shape", path))
        path = g.cast(g("Equal", path, wanted), VarType.INT64)
    if given:
        return g.within(path, 2, lengths, g.constant(0), VarType.INT64)
    return g.unsqueeze(path, [2])


@converts("beam_step", "Logits LogProbs Finished Lengths Penalties")
def beam_step(g: Graph, call: Call) -> list[str]:
    logits, finished = call("Logits"), call("Finished").name
    words, end = g.size(logits.name, 2), g.constant(call.attrs["end_token"])
    free, impossible = (g.constant(cost, logits.dtype) for cost in (0, IMPOSSIBLE))
    # A finished beam can only repeat the end token.
    repeats = g("Where", g("Equal", g.positions(words), end), free, impossible)
    steps = g(
        "Where", g.unsqueeze(finished, [2]), repeats, log_softmax(g, logits.name, logits.dtype, 2)
    )
    totals = g("Add", g.unsqueeze(call("LogProbs").name, [2]), steps)
    beams = g.sizes(logits.name, 1, 2)
    flat = g.reshape(totals, g.sizes(totals, 0, 1), g("Mul", beams, words))
    if penalties := call.optional("Penalties"):
        ranked = g("Div", totals, g.unsqueeze(penalties.name, [2]))
        best = largest(g, g.reshape(ranked, g("Shape", flat)), logits.dtype, 1, beams)[1]
        scores = g("GatherElements", flat, best, axis=1)
    else:
        scores, best = largest(g, flat, logits.dtype, 1, beams)
    tokens, parents = g("Mod", best, words), g("Div", best, words)
    had_finished = g.from_each_row(finished, 2, parents)
    grown = g.cast(g("Not", had_finished), VarType.INT64)
    lengths = g("Add", g.from_each_row(call("Lengths").name, 2, parents), grown)
    return [scores, tokens, parents, g("Or", had_finished, g("Equal", tokens, end)), lengths]


@converts("gather_beams", "X Parents")
def gather_beams(g: Graph, call: Call) -> str:
    parents = g.in_range(call("Parents").name, g.sizes(call().name, 1, 2), "a beam's parent")
    return g.from_each_row(call().name, call().rank, parents)


@converts("tile_beams", "X")
def tile_beams(g: Graph, call: Call) -> str:
    copies = g.constant(call.attrs["beam_size"])
    rows = g.positions(g("Mul", g.size(call().name, 0), copies))
    return g.gather(call().name, g("Div", rows, copies))


@converts("gather_tree", "Ids Parents")
def gather_tree(g: Graph, call: Call) -> str:
    ids, parents = call("Ids"), g.cast(call("Parents").name, VarType.INT64)
    # The first step has no parents, whatever it holds. A loop needs a step for its shapes.
    parents = g.in_range(g.slice(parents, 0, 1), g.sizes(ids.name, 2, 3), "a beam's parent")
    parents = g.pad(parents, VarType.INT64, [(1, 0), (0, 0), (0, 0)])
    words = g.nonempty(ids.name, 3, ids.dtype, [0])
    count, form = g.size(words, 0), Tensor("", ids.shape[1:], VarType.INT64)
    last = g("Expand", g.positions(g.size(ids.name, 2)), g.sizes(ids.name, 1, 3))

    def step(number: str, beams: list[Tensor]) -> Step:
        time = counted_back(g, number, count)
        tokens, earlier = (
            g.from_each_row(g.gather(x, time), 2, beams[0].name) for x in (words, parents)
        )
        return Step([form.like(earlier)], [Tensor(tokens, form.shape, ids.dtype)])

    _, (backwards,) = repeat(g, [form.like(last)], step, count)
    return g.slice(g.flip(backwards.name, 0), 0, 0, g.sizes(ids.name, 0, 1))


@converts("freeze_finished", "New Old Finished")
def freeze_finished(g: Graph, call: Call) -> str:
    new, finished = call("New"), call("Finished")
    rows = g.unsqueeze(finished.name, range(finished.rank, new.rank))
    return g.where(rows, call("Old").name, new.name, new.dtype)
