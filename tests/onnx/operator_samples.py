"""Small programs that between them use every operator that can be exported.

A sample takes `x`, which declares an input of the dtype under test, and returns its outputs. The
sizes N and M vary from run to run. Operators share a sample only if fluidc refuses them together.
"""

import numpy as np

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.layers.builder import emit
from fluidc.graph_compiler.ops import OPERATORS

N, M = "N", "M"
# The first size of an input of N sequences, whose lengths go up to M; and of one with others.
TOKENS, OTHER_TOKENS = "tokens", "other tokens"
FAR = [-(2**31), -100, -4, -3, -1, 0, 2, 3, 100, 2**31 - 1]


def op(type, *inputs, **attrs):
    """The operator on inputs in the order of its slots."""
    slots = [slot.name for slot in OPERATORS[type].inputs]
    return emit(type, dict(zip(slots, inputs, strict=False)), **attrs)


def each(types, *inputs, **attrs):
    return [op(type, *inputs, **attrs) for type in types.split()]


def ids(x, *shape, high):
    """Of the dtype under test. Some runs have one of -1, or of `high`."""
    return x(*shape, ids_below=high)


def table(x, *shape):
    return x(*shape, dtype="float32")


def divisor(x):
    return x(N, M, 3, extreme=True, nonzero=True)


def slices(x):
    whole = table(x, N, M, 3)
    return [
        op("strided_slice", whole, axes=[1], starts=[start], ends=[end], strides=[step])
        for start in FAR
        for end, step in zip(FAR * 2, [-1] * 10 + [1, 2, -2, 2**31 - 1, -(2**31)] * 2, strict=True)
    ]


def slices_by_tensors(x):
    whole, (start, end, step) = table(x, N, M), (x(1, among=FAR[1:-1]) for _ in range(3))
    step = op("elementwise_mod", step, step * 0 + 2) * 3 - 2
    return [
        layers.slice(whole, [1], start, end),
        layers.slice(whole, [0, 1], [1, start], [end, 100]),
        layers.strided_slice(whole, [1], [start], [end], [-1]),
        layers.strided_slice(whole, [1], start, end, step),
    ]


def reshapes(x):
    whole = x(N, M, 2)
    shapes = [0, -1], [-1, 2], [0, 0, -1, 1], [-1, 0], [0, -1, 2], [-1]
    return [
        *(op("reshape2", whole, shape=shape) for shape in shapes),
        *(op("flatten2", whole, axis=axis) for axis in range(4)),
        op("reshape", whole, shape=[0, 0, 1, 2]),
        op("flatten", whole, axis=2),
    ]


def reshapes_by_tensors(x):
    whole = x(N, M, 2)
    sizes = layers.shape(whole)
    return [
        layers.reshape(whole, [sizes[0], -1]),
        layers.reshape(whole, [0, sizes[1], -1, 1]),
        layers.reshape(whole, [-1, sizes[2]]),
        layers.reshape(whole, sizes),
    ]


def moves(x):
    whole, other = x(N, M, 3, extreme=True), x(N, M, 3)
    wide = op("unsqueeze2", whole, axes=[1, -1])
    return [
        *each("transpose transpose2", whole, axis=[2, 0, 1]),
        *each("squeeze squeeze2", wide, axes=[-1, 1]),
        op("unsqueeze", whole, axes=[0]),
        *(op(kind, [whole, other], axis=a) for kind in ("concat", "stack") for a in (0, 1, -1)),
        op("unstack", whole, axis=-1, num=3),
        op("split", whole, axis=2, num=3),
        op("split", whole, axis=-1, sections=[0, -1, 1]),
        op("reverse", whole, axis=[0, 1]),
        op("flip", whole, dims=[-1]),
        whole[1:, 5::-2],
        op("roll", whole, shifts=[-7, 1, 4], dims=[0, 1, 2]),
        op("tril_triu", whole, diagonal=1, lower=True),
        op("tril_triu", whole, diagonal=-1, lower=False),
        op("expand", whole, expand_times=[2, 1, 3]),
        op("expand", whole, expand_times=[1, 0, 1]),
        op("pad", whole, paddings=[1, 0, 0, 2, 1, 1], pad_value=1.5),
        op("pad2d", op("unsqueeze", whole, axes=[1]), paddings=[1, 0, 2, 1], pad_value=3.0),
        *each("assign rnn_memory_helper shape is_empty fill_zeros_like", whole),
        op("fill_any_like", whole, value=2.5),
        layers.fill_constant_batch_size_like(whole, [2, -1], x.dtype, 3, 1, 1),
        op("fill_constant", layers.shape(whole), dtype=whole.dtype, value=1.0),
        op("tile_beams", whole, beam_size=2),
        op("freeze_finished", whole, other, x(N, M, dtype="bool")),
    ]


def casts(x):
    """What a float becomes in an integer type that cannot hold it is left to the processor."""
    is_float = x.dtype.startswith("float")
    whole, small = x(N, M, 3, extreme=True), x(N, M, among=[0, 0.5, 1.5, 2.75, 100])
    integers = ["int8", "uint8", "int16", "int32", "int64"]
    return [
        *(layers.cast(whole, dtype) for dtype in ("bool", "float16", "float32", "float64")),
        *(layers.cast(small if is_float else whole, dtype) for dtype in integers),
        layers.cast(layers.cast(small, "int32"), "float32"),
        layers.cast(layers.cast(whole, "bool"), x.dtype),
    ]


def scalings(x):
    whole = x(N, M, 3, extreme=True)
    return [
        op("scale", whole, scale=2.5, bias=-1.5),
        op("scale", whole, scale=-3.0, bias=300.0, bias_after_scale=False),
        op("scale", whole, scale=2.0**33, bias=0.0),
        op("clip", whole, min=-2.5, max=3.5),
        op("clip", whole, min=-1e30, max=1e30),
        op("clip", whole, min=1.5, max=float("inf")),
        *(op("pow", whole, factor=factor) for factor in (0.0, 1.0, 2.0, 3.0, 7.0)),
        op("increment", x(1, extreme=True), step=2.5),
        *each("relu abs sign square", whole),
    ]


def activations(x):
    whole = x(N, M, 3, extreme=True)
    return [
        *each("sigmoid tanh softplus logsigmoid erf exp log log1p sqrt rsqrt reciprocal", whole),
        *each("asin acos atan floor ceil round softsign relu6 brelu leaky_relu", whole),
        *each("thresholded_relu soft_relu elu selu swish mish stanh hard_swish", whole),
        *each("hard_sigmoid hard_shrink softshrink", whole),
        *(op("pow", whole, factor=factor) for factor in (-2.0, -0.5, 0.5, 1.5)),
        layers.log(layers.sigmoid(whole)),
    ]


def differences(x):
    """These subtract near equals, so their tails have few digits in fluidc too."""
    whole = x(N, M, 3)
    return [*each("gelu tanh_shrink sin cos", whole), op("gelu", whole, approximate=True)]


def softmaxes(x):
    logits = x(N, M, 3, among=[0, 1, -30, -70, -200, -1e4, -np.inf, np.nan] + [2, 3] * 4)
    found = [op(kind, logits, axis=a) for kind in ("softmax", "log_softmax") for a in (1, -1)]
    return [*found, layers.log(found[1])]


def reductions(types, **options):
    def sample(x):
        whole = x(N, M, 3, **options)
        return [each(types, whole, dim=dim, keep_dim=dim == [1]) for dim in ([1], [-1], [0, 2])]

    return sample


def summed(x, *shape):
    """Integers at their limits. The sum of extreme floats would depend on their order."""
    return x(*shape, extreme="int" in x.dtype)


def sums(x):
    whole, other = summed(x, N, M, 3), summed(x, N, M, 3)
    return [
        *(each("reduce_sum reduce_prod", whole, dim=dim) for dim in ([1], [-1], [0, 2])),
        op("reduce_sum", whole, reduce_all=True),
        op("cumsum", whole, axis=1),
        op("cumsum", whole, axis=0, exclusive=True, reverse=True),
        op("sum", [whole, other, whole]),
        op("dot", whole, other),
        *each("l1_norm squared_l2_norm", whole),
        each("partial_sum partial_concat", [summed(x, N, 4), summed(x, N, 4)], start_index=1),
    ]


def losses(x):
    a, b, labels = x(N, M), x(N, M), x(N, M, among=[0, 1, 0.25])
    return [
        op("sigmoid_cross_entropy_with_logits", a * 20, labels),
        op("sigmoid_cross_entropy_with_logits", a, labels, ignore_index=1, normalize=True),
        op("log_loss", x(N, M, among=[0, 0.1, 0.5, 1]), labels, epsilon=1e-4),
        op("huber_loss", a, b, delta=0.5),
        op("smooth_l1_loss", x(N, 2, 3), x(N, 2, 3), sigma=2.0),
        op("rank_loss", a, b, labels),
        op("margin_rank_loss", a, b, labels, margin=0.1),
        [op("kldiv_loss", a, labels, reduction=how) for how in ("none", "sum")],
        op("label_smooth", x(N, 3), epsilon=0.1),
        op("cos_sim", x(N, 2, 3), x(N, 2, 3)),
    ]


def normalizations(x):
    image, statistics = x(N, 4, M, 3), [x(4, among=[0.5, 1, 2]) for _ in range(4)]
    far = x(N, 4, among=[1000, 1001, 1003, 1007])
    return [
        op("layer_norm", image, x(3), x(3), begin_norm_axis=3),
        op("layer_norm", image, begin_norm_axis=1),
        op("layer_norm", far),
        op("group_norm", image, x(4), x(4), groups=2),
        op("instance_norm", image, x(4), x(4)),
        op("batch_norm", image, *statistics, is_test=True)[0],
        op("batch_norm", far, *statistics[:2], x(4, among=[1001]), statistics[3], is_test=True)[0],
        op("norm", image, axis=1),
        op("spectral_norm", x(2, 3), x(2), x(3)),
    ]


def products(x):
    rows, batch, weight = x(N, M), x(N, M, 3), x(3, 2)
    return [
        op("mul", batch, weight, x_num_col_dims=2),
        op("mul", x(N, 2, 3), x(6, 2)),
        op("matmul", batch, weight, alpha=0.3),
        op("matmul", batch, batch, transpose_x=True),
        op("matmul", batch, batch, transpose_y=True),
        op("matmul", rows, rows, transpose_y=True),
        op("matmul", x(2, 3), batch, transpose_y=True),
        op("bmm", batch, x(N, 3, 2)),
        op("addmm", x(N, 2), x(N, 3), weight, alpha=2.0, beta=0.5),
    ]


def pools(kind, *settings):
    def sample(x):
        image = x(N, 2, 4, 5)
        return [op("pool2d", image, pooling_type=kind, ksize=[2, 3], **s) for s in settings]

    return sample


WINDOWS = [
    {"paddings": [1, 2], "strides": [2, 1]},
    {"paddings": [1, 0, 0, 1], "exclusive": False},
    {"padding_algorithm": "SAME", "strides": [3, 2]},
    {"padding_algorithm": "SAME", "strides": [1, 4], "exclusive": False},
    {"padding_algorithm": "VALID", "data_format": "NHWC"},
    {"global_pooling": True},
]
WIDE_PADDINGS = [
    {"paddings": [2, 3]},
    {"paddings": [0, 3, 4, 1], "strides": [2, 2], "exclusive": False},
]


def convolutions(x):
    image = x(N, 2, 4, M)
    return [
        op("conv2d", image, x(3, 2, 2, 2), paddings=[3, 2], dilations=[2, 1]),
        op("conv2d", image, x(3, 2, 1, 2), padding_algorithm="SAME", strides=[3, 1]),
        op("depthwise_conv2d", image, x(2, 1, 3, 1), groups=2, strides=[1, 2]),
    ]


def sequence_moves(x):
    rows = x(TOKENS, 2, extreme=True)
    return [
        op("sequence_reverse", rows),
        *(op("sequence_pool", rows, pooltype=kind, pad_value=3.0) for kind in ("FIRST", "LAST")),
        op("sequence_pad", rows, x(1)),
        op("lod_reset", op("reverse", rows, axis=[1]), rows),
        op("concat", [rows, x(TOKENS, 1)], axis=1),
        op("reshape2", rows, shape=[-1, 1, 2]),
        op("sequence_state", rows, shape=[2], dtype=rows.dtype, value=1.0),
        rows[:, ::-1],
    ]


def sequence_sums(x):
    rows, kinds = x(TOKENS, 2), ("SUM", "AVERAGE", "SQRT", "MAX")
    return [
        *(op("sequence_pool", rows, pooltype=kind, pad_value=3.0) for kind in kinds),
        layers.log(op("sequence_softmax", x(TOKENS, 1, among=[0, 1, 2, -30, -70, -np.inf]))),
        op("sequence_conv", rows, x(6, 2), contextlength=3, contextstart=-1),
    ]


def recurrences(x):
    def rows(width):
        return x(TOKENS, width, finite=True)

    def finite(*shape):
        return x(*shape, finite=True)

    state = finite(N, 2)
    return [
        layers.dynamic_gru(rows(6), 2, h_0=state, is_reverse=True),
        layers.dynamic_lstm(rows(8), 8, use_peepholes=False, dtype=x.dtype)[0],
        layers.dynamic_lstmp(rows(8), 8, 1, dtype=x.dtype),
        layers.gru_unit(finite(N, 6), state, 6)[0],
        op("lstm_unit", finite(N, 8), state),
    ]


def cells(x):
    class Plain(layers.RNNCell):
        def call(self, step, state):
            return [layers.fc([step, state], 2, act="tanh")] * 2

    steps, state = x(N, M, 3), x(N, 2, finite=True)
    lengths = x(N, dtype="int64", among=[-1, 0, 1, 2, 2**30])
    return [
        layers.rnn(layers.GRUCell(2, dtype=x.dtype), steps, state),
        layers.rnn(layers.LSTMCell(2, dtype=x.dtype), steps, [state, state], lengths),
        layers.rnn(Plain(), steps, state),
        layers.rnn(Plain(), steps, state, lengths, is_reverse=True),
    ]


def stacked_lstm(x):
    states = [x(2, N, 2, finite=True) for _ in range(2)]
    return layers.lstm(x(M, N, 3, finite=True), *states, 9, 2, 1, is_bidirec=True, is_test=True)


def viterbi(x):
    moves, lengths = x(5, 3, finite=True), x(N, dtype="int64", ids_below="M + 1")
    return [
        op("crf_decoding", x(TOKENS, 3, finite=True), moves),
        op("crf_decoding", x(N, M, 3, finite=True), moves, None, lengths),
    ]


def beam_step(x):
    finished, lengths = x(N, 2, dtype="bool"), x(N, 2, dtype="int64")
    return op("beam_step", x(N, 2, 3), x(N, 2, finite=True), finished, lengths, end_token=1)


def arrays(x):
    zero, one = (layers.fill_constant([1], "int64", n) for n in (0, 1))
    items = layers.array_write(x(N, M), one, layers.array_write(x(N, M), zero))
    return [
        layers.array_read(items, x(1, dtype="int64", ids_below=2)),
        layers.array_length(items),
        layers.tensor_array_to_tensor(items, 1),
        layers.tensor_array_to_tensor(items, 0, use_stack=True),
    ]


def array_writes(x):
    items = layers.array_write(table(x, N, 2), layers.fill_constant([1], "int64", 0))
    layers.array_write(table(x, N, 2), x(1, among=[-1, 0, 1]), items)
    return layers.tensor_array_to_tensor(items, 1)[0]


def narrow_chain(x):
    """Each step wraps around, or overflows, in the dtype itself."""
    whole = x(N, M, extreme=True)
    return layers.cast(op("elementwise_max", whole * whole + whole, whole), "float64")


def branches(x):
    first, second = x(N, M), x(N, 2)
    return [
        layers.cond(x(1, dtype="bool"), lambda: first, lambda: second),
        op("select_input", [first, x(N, M)], x(1, dtype="int32", among=[0, 1])),
    ]


def ranges(x):
    return op("range", x(1, among=[-3, 0, 2.5]), x(1, among=[-4, 7]), x(1, among=[-2, 0, 1, 1.5]))


def as_numpy_does(x):
    whole = x(N, M, 3)
    one, three, rest = (layers.fill_constant([1], "int64", n) for n in (1, 3, -1))
    column = op("reshape_to", whole, [rest, one, three])
    return [
        op("drop_axes", column, axes=[1]),
        op("broadcast_to", column, [three, one, three, one]),
        op("take", whole, x(2, 2, dtype="int64", ids_below=3), axis=2),
        op("select", table(x, N, M, 1) > 0, whole, x(3)),
    ]


SAMPLES = {
    "as NumPy does": as_numpy_does,
    "moves": moves,
    "slices": slices,
    "slices by tensors": slices_by_tensors,
    "plain slices": lambda x: [x(N, M, 3)[-100:2, 1:100, 5:], x(N, M, 3)[:, 3:1, -1]],
    "an index past the end": lambda x: x(N, M, 3)[:, 2],
    "an index before the start": lambda x: x(N, M)[-2, -1],
    "an index in a tensor": lambda x: table(x, N, M)[:, x(1, among=[-9, -1, 0, 2, 9])],
    "reshapes": reshapes,
    "reshapes by tensors": reshapes_by_tensors,
    "a reshape that may not fit": lambda x: op("reshape2", x(N, M), shape=[0, 3, -1]),
    "a squeeze that may not fit": lambda x: op("squeeze2", x(N, M), axes=[1]),
    "an unstack that may not fit": lambda x: op("unstack", x(N, M), axis=1, num=1),
    "equal parts": lambda x: op("split", x(N, M), axis=1, num=2),
    "the rest of a split": lambda x: op("split", x(N, M), axis=1, sections=[1, -1]),
    "expand_as": lambda x: op("expand_as", x(1, 2), x(N, M)),
    "expand by a tensor": lambda x: op("expand", table(x, N, 2), x(2, among=[0, 1, 2, 3, -1])),
    "mirrored margins": lambda x: op("pad2d", x(N, 1, M, 3), paddings=[1, 2, 2, 0], mode="reflect"),
    "copied margins": lambda x: op("pad2d", x(N, 1, M, 3), paddings=[4, 0, 1, 2], mode="edge"),
    "casts": casts,
    "integers and floats": lambda x: [x(N, M) * table(x, N, M), x(N, M) * 0.5],
    "a chain": narrow_chain,
    "ranges": ranges,
    "arithmetic": lambda x: each(
        "elementwise_add elementwise_sub elementwise_mul elementwise_max elementwise_min",
        x(N, M, 3, extreme=True),
        x(N, M, 3, extreme=True),
    ),
    "broadcasts": lambda x: [
        op("elementwise_add", x(N, M, 3), x(N), axis=0),
        op("elementwise_max", x(M), x(N, M, 3), axis=1),
        op("elementwise_mul", x(N, M, 3), x(N, 1), axis=0),
        op("elementwise_sub", x(N, M), x(M, 1), axis=1),
        op("elementwise_min", x(N, 1, 3), x(M, 1)),
    ],
    "divisions": lambda x: each(
        "elementwise_div elementwise_mod elementwise_floordiv", x(N, M, 3, extreme=True), divisor(x)
    ),
    "divisions by zero": lambda x: each(
        "elementwise_div elementwise_mod elementwise_floordiv", x(N, M), x(N, M, among=[0, 2, 3])
    ),
    "powers": lambda x: op(
        "elementwise_pow", x(N, M, 3, extreme=True), x(N, M, 3, among=[0, 1, 2, 3, 19, 39, 127])
    ),
    "negative powers": lambda x: op("elementwise_pow", x(N, M), x(1, among=[-2, -1, 2])),
    "comparisons": lambda x: each(
        "equal not_equal less_than less_equal greater_than greater_equal "
        "logical_and logical_or logical_xor",
        x(N, M, 3, extreme=True),
        x(N, M, 3, extreme=True),
    ),
    "logical_not": lambda x: op("logical_not", x(N, M, extreme=True)),
    "choose": lambda x: op("choose", x(N, M, extreme=True), x(N, M), x(N, M, among=[0, 1])),
    "prelu": lambda x: op("prelu", x(N, 3, M, extreme=True), x(3), mode="channel"),
    "maxout": lambda x: op("maxout", x(N, 4, M, extreme=True), groups=2),
    "scalings": scalings,
    "clip by tensors": lambda x: op("clip", x(N, M), x(1), x(1), min=-9.0, max=9.0),
    "print": lambda x: op("print", x(N, M)),
    "dropout": lambda x: [
        op("dropout", x(N, M), dropout_prob=0.25, is_test=True, dropout_implementation=how)
        for how in ("downgrade_in_infer", "upscale_in_train")
    ],
    "activations": activations,
    "differences": differences,
    "softmaxes": softmaxes,
    "sums": sums,
    "means": lambda x: [op("mean", summed(x, N, M)), op("reduce_mean", summed(x, N, M), dim=[1])],
    "extremes": reductions("reduce_max reduce_min", extreme=True),
    "all and any": reductions("reduce_all reduce_any"),
    "positions": lambda x: [each("arg_max arg_min", x(N, M, 3, extreme=True), axis=1)],
    "positions in a vector": lambda x: each("arg_max arg_min", x(M), axis=0),
    "positions in rows": lambda x: each("arg_max arg_min", x(N, M, 3, extreme=True), axis=-1),
    "top_k": lambda x: op("top_k", x(N, M, extreme=True), k=3),
    "losses": losses,
    "a loss of unequal shapes": lambda x: op("huber_loss", x(N, M), x(M, N), delta=1.0),
    "a sum of unequal shapes": lambda x: op("sum", [x(N, M), x(M, N)]),
    "normalizations": normalizations,
    "products": products,
    "lookup_table": lambda x: op("lookup_table", table(x, 5, 2), ids(x, TOKENS, 1, high=5)),
    "lookup_table_v2": lambda x: fluid.embedding(ids(x, N, M, high=5), [5, 2], padding_idx=-1),
    "a table": lambda x: op("lookup_table_v2", x(5, 2), x(N, dtype="int64", ids_below=5)),
    "pooled lookup": lambda x: op(
        "fused_embedding_seq_pool", table(x, 5, 2), ids(x, TOKENS, 1, high=5)
    ),
    "one_hot": lambda x: op("one_hot", ids(x, TOKENS, 1, high=5), depth=5),
    "one_hot_v2": lambda x: op("one_hot_v2", ids(x, N, M, high=5), depth=5),
    "one_hot of any id": lambda x: op(
        "one_hot_v2", x(N, M, extreme=True), depth=3, allow_out_of_range=True
    ),
    "gather": lambda x: op("gather", table(x, M, 2), ids(x, N, 1, high="M")),
    "gather by sequences": lambda x: op("gather", table(x, 4, 2), ids(x, TOKENS, 1, high=4)),
    "gather_nd": lambda x: op("gather_nd", table(x, 3, 3, M), ids(x, N, 2, high=3)),
    "gather_nd of one": lambda x: op("gather_nd", x(3, 3), x(2, dtype="int32", ids_below=3)),
    "gather_beams": lambda x: op("gather_beams", x(N, 3, M), x(N, 3, dtype="int64", ids_below=3)),
    "gather_tree": lambda x: op("gather_tree", x(M, N, 3), ids(x, M, N, 3, high=3)),
    "max pools": pools("max", *WINDOWS),
    "average pools": pools("avg", *WINDOWS, *WIDE_PADDINGS),
    "max pools of padding": pools("max", *WIDE_PADDINGS),
    "a window that may not fit": lambda x: op(
        "pool2d", x(N, 1, M, 3), pooling_type="max", ksize=[2, 2], strides=[2, 2]
    ),
    "convolutions": convolutions,
    "sequence moves": sequence_moves,
    "sequence sums": sequence_sums,
    "other sequences": lambda x: op("elementwise_add", x(TOKENS, 2), x(OTHER_TOKENS, 2)),
    "sequence_expand": lambda x: each("sequence_expand sequence_expand_as", x(N, 2), x(TOKENS, 1)),
    "too few to expand": lambda x: op("sequence_expand_as", x(1, 2), x(TOKENS, 1)),
    "a short maxlen": lambda x: op("sequence_pad", x(TOKENS, 2), x(2), padded_length=3),
    "sequence_unpad": lambda x: layers.sequence_pool(
        op("sequence_unpad", table(x, N, M, 2), ids(x, N, high="M + 1")), "last"
    ),
    "sequence_mask": lambda x: [
        layers.sequence_mask(x(N, M, among=[-1, 0, 1.5, 4]), maxlen, dtype)
        for maxlen, dtype in [
            (None, "bool"),
            (3, "float32"),
            (x(1, dtype="int32", among=[-1, 2]), "int8"),
        ]
    ],
    "recurrences": recurrences,
    "cells": cells,
    "stacked lstm": stacked_lstm,
    "viterbi": viterbi,
    "beam_step": beam_step,
    "arrays": arrays,
    "array writes": array_writes,
    "branches": branches,
}
