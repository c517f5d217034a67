"""ONNX forms of CRF decoding and of the steps of beam search."""

from fluidc._kernels.beams import IMPOSSIBLE
from fluidc.graph.dtypes import VarType
from fluidc.onnx.graph import END, Call, Graph, Tensor, converts, require
from fluidc.onnx.repetition import Step, counted_back, repeat
from fluidc.onnx.sequences import sequences_in


def _viterbi(g: Graph, emission: Tensor, weights: Tensor, lengths: str) -> str:
    """The best tags, `[batch, time]`. Of equals the lowest wins, from the last token back."""
    first, last = (g("Gather", weights.name, g.constant(row)) for row in (0, 1))
    moves, count = g.slice(weights.name, 0, 2, END), g.size(emission.name, 1)
    moves_into, ends = g.swap(moves, 2), g.unsqueeze(g("Sub", lengths, g.constant(1)), [1])
    form = Tensor("", (-1, weights.shape[1]), emission.dtype)

    def for_each_row(row: str) -> list[Tensor]:
        return [form.like(g("Expand", row, g.join(g.sizes(emission.name, 0, 1), [1])))]

    def forward(time: str, arrivals: list[Tensor]) -> Step:
        score = g("Add", arrivals[0].name, g("Gather", emission.name, time, axis=1))
        best = g("ReduceMax", g("Add", g.unsqueeze(score, [2]), moves), axes=[1], keepdims=0)
        return Step([form.like(best)], [form.like(score)])

    _, (scores,) = repeat(g, for_each_row(first), forward, count)

    def backward(number: str, departures: list[Tensor]) -> Step:
        time = counted_back(g, number, count)
        onward = g("Where", g("Less", time, ends), departures[0].name, last)
        tags = g("ArgMax", g("Add", g("Gather", scores.name, time), onward), axis=1, keepdims=0)
        return Step(
            [form.like(g("Gather", moves_into, tags))], [Tensor(tags, (-1,), VarType.INT64)]
        )

    _, (tags,) = repeat(g, for_each_row(last), backward, count)
    return g.swap(g.slice(tags.name, 0, -1, -END, -1), 2)


@converts("crf_decoding", "Emission* Transition Label* Length")
def crf_decoding(g: Graph, call: Call) -> str:
    emission, given = call("Emission"), call.optional("Length")
    require(emission.rank == 3, "its emissions are not [batch, time, tags]")
    lengths = (
        g.clamped_lengths(given, emission.name) if given else sequences_in(call, "Emission").lengths
    )
    path = _viterbi(g, emission, call("Transition"), lengths)
    if label := call.optional("Label"):
        require(label.lod_level == emission.lod_level, "it mixes rows and sequences")
        wanted = g.reshape(g.cast(label.name, VarType.INT64), g("Shape", path))
        path = g.cast(g("Equal", path, wanted), VarType.INT64)
    if given:
        return g.within(path, 2, lengths, g.constant(0), VarType.INT64)
    return g.unsqueeze(path, [2])


@converts("beam_step", "Logits LogProbs Finished Lengths")
def beam_step(g: Graph, call: Call) -> list[str]:
    logits, finished = call("Logits"), call("Finished").name
    words, end = g.size(logits.name, 2), g.constant(call.attrs["end_token"])
    free, impossible = (g.constant(cost, logits.dtype) for cost in (0, IMPOSSIBLE))
    # A finished beam can only repeat the end token.
    repeats = g("Where", g("Equal", g.positions(words), end), free, impossible)
    steps = g("Where", g.unsqueeze(finished, [2]), repeats, g("LogSoftmax", logits.name, axis=2))
    totals = g("Add", g.unsqueeze(call("LogProbs").name, [2]), steps)
    scores, best = g.several(2, "TopK", g("Flatten", totals), g.sizes(logits.name, 1, 2))
    tokens, parents = g("Mod", best, words), g("Div", best, words)
    had_finished = g.from_each_row(finished, 2, parents)
    grown = g.cast(g("Not", had_finished), VarType.INT64)
    lengths = g("Add", g.from_each_row(call("Lengths").name, 2, parents), grown)
    return [scores, tokens, parents, g("Or", had_finished, g("Equal", tokens, end)), lengths]


@converts("gather_beams", "X Parents")
def gather_beams(g: Graph, call: Call) -> str:
    return g.from_each_row(call().name, call().rank, g.cast(call("Parents").name, VarType.INT64))


@converts("tile_beams", "X")
def tile_beams(g: Graph, call: Call) -> str:
    copies = g.constant(call.attrs["beam_size"])
    rows = g.positions(g("Mul", g.size(call().name, 0), copies))
    return g("Gather", call().name, g("Div", rows, copies))


@converts("gather_tree", "Ids Parents")
def gather_tree(g: Graph, call: Call) -> str:
    ids, parents = call("Ids"), g.cast(call("Parents").name, VarType.INT64)
    count, form = g.size(ids.name, 0), Tensor("", ids.shape[1:], VarType.INT64)
    last = g("Expand", g.positions(g.size(ids.name, 2)), g.sizes(ids.name, 1, 3))

    def step(number: str, beams: list[Tensor]) -> Step:
        time = counted_back(g, number, count)
        tokens, earlier = (
            g.from_each_row(g("Gather", x, time), 2, beams[0].name) for x in (ids.name, parents)
        )
        return Step([form.like(earlier)], [Tensor(tokens, form.shape, ids.dtype)])

    _, (backwards,) = repeat(g, [form.like(last)], step, count)
    return g.slice(backwards.name, 0, -1, -END, -1)


@converts("freeze_finished", "New Old Finished")
def freeze_finished(g: Graph, call: Call) -> str:
    new, finished = call("New"), call("Finished")
    rows = g.unsqueeze(finished.name, range(finished.rank, new.rank))
    return g.where(rows, call("Old").name, new.name, new.dtype)
