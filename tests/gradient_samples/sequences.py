import fluidc as fluid
from fluidc import layers

RAGGED, NESTED = [[0, 3, 1, 0, 4]], [[2, 0, 3], [0, 3, 1, 0, 4]]


def pool(kind):
    return lambda g: layers.sequence_pool(g.floats(8, 1, 3, lod=NESTED), kind)


def pad(g):
    filler = layers.fill_constant([1], g.dtype, 2)
    return layers.sequence_pad(g.floats(8, 3, lod=RAGGED), filler, maxlen=5)[0]


def scatter(g):
    index = g.ints(8, 1, high=3, lod=RAGGED)
    return layers.sequence_scatter(g.floats(5, 3), index, g.floats(8, 1, lod=RAGGED))


def padded_ctc(g):
    lengths = {"input_length": g.values([5, 0, 3]), "label_length": g.values([2, 0, 1])}
    return layers.warpctc(g.floats(5, 3, 4), g.values([[1, 1], [0, 0], [3, 0]]), **lengths)


def beam_scores(g):
    class Scores(layers.BeamSearchDecoder):
        def finalize(self, outputs, final_states, sequence_lengths):
            return outputs.scores, final_states.cell_states

    def embed(ids):
        return fluid.embedding(ids, [4, 3], param_attr="embedding", dtype=g.dtype)

    decoder = Scores(layers.GRUCell(4, dtype=g.dtype), 0, 1, 3, embed)
    return layers.dynamic_decode(decoder, g.floats(2, 4), max_step_num=3, impute_finished=True)


SAMPLES = {
    **{kind: pool(kind) for kind in ("sum", "average", "sqrt", "max", "first", "last")},
    "softmax": lambda g: layers.sequence_softmax(g.floats(8, 1, lod=RAGGED)),
    "conv": lambda g: layers.sequence_conv(g.floats(8, 1, 3, lod=RAGGED), 2, filter_size=4),
    "row_conv": lambda g: layers.row_conv(g.floats(8, 3, lod=RAGGED), 2),
    "padded row_conv": lambda g: layers.row_conv(g.floats(2, 4, 3), 5),
    "concat": lambda g: layers.sequence_concat(
        [g.floats(8, 2, lod=NESTED), g.floats(4, 2, lod=[[1, 1, 0], [1, 3]])]
    ),
    "slice": lambda g: layers.sequence_slice(
        g.floats(8, 2, lod=RAGGED), g.values([0, 1, 0, 0, 3]), g.values([0, 2, 0, 0, 1])
    ),
    "expand rows": lambda g: layers.sequence_expand(g.floats(3, 2), g.floats(8, lod=NESTED), 0),
    "expand sequences": lambda g: layers.sequence_expand(
        g.floats(9, 2, lod=[[1, 2, 3, 3, 0]]), g.floats(8, lod=RAGGED)
    ),
    "expand_as": lambda g: layers.sequence_expand_as(g.floats(5, 2), g.floats(8, lod=RAGGED)),
    "pad": pad,
    "unpad": lambda g: layers.sequence_unpad(g.floats(3, 4), g.values([2, 0, 4])),
    "reshape": lambda g: layers.sequence_reshape(g.floats(8, 4, lod=RAGGED), 2),
    "reverse": lambda g: layers.sequence_reverse(g.floats(8, 2, lod=RAGGED)),
    "scatter": scatter,
    "lod_reset": lambda g: layers.lod_reset(g.floats(4, 2), target_lod=[0, 1, 4]),
    "crf": lambda g: layers.linear_chain_crf(
        g.floats(8, 3, lod=RAGGED), g.ints(8, 1, high=3, lod=RAGGED)
    ),
    "padded crf": lambda g: layers.linear_chain_crf(
        g.floats(3, 4, 5), g.ints(3, 4, high=5), length=g.values([2, 0, 4])
    ),
    "ctc": lambda g: layers.warpctc(
        g.floats(8, 4, lod=RAGGED), g.values([[2], [2], [1], [3], [3]], lod=[[0, 2, 2, 0, 1]])
    ),
    "padded ctc": padded_ctc,
    "tile beams": lambda g: layers.BeamSearchDecoder.tile_beam_merge_with_batch(g.floats(2, 4), 3),
    "beam search": beam_scores,
}
