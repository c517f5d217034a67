from functools import partial

from fluidc import layers

ON_ALL_NUMBERS = """
    abs atan brelu ceil cos cumsum elu erf exp floor gelu hard_shrink hard_sigmoid hard_swish
    leaky_relu log_softmax logsigmoid logsumexp mean mish relu relu6 round selu sigmoid sign sin
    soft_relu softmax softplus softshrink softsign square stanh swish tanh tanh_shrink
    thresholded_relu assign
"""
ON_FRACTIONS = "acos asin log log1p reciprocal rsqrt sqrt"
BINARY = ("add", "sub", "mul", "div", "max", "min", "pow", "mod")
BROADCASTS = {
    "alike": ((2, 3), (2, 3), -1),
    "along an axis": ((2, 3, 4), (3,), 1),
    "both stretched": ((2, 1, 4), (1, 3, 1), -1),
    "left is smaller": ((4,), (2, 3, 4), -1),
}
REDUCED_AXES = {"all": None, "middle": 1, "last two": [1, 2], "outer two": [0, -1]}


def unary(name, low, high, g, **options):
    return getattr(layers, name)(g.floats(4, 9, low=low, high=high), **options)


def binary(name, x_shape, y_shape, axis, g):
    x, y = (g.floats(*shape, low=0.5, high=2) for shape in (x_shape, y_shape))
    return getattr(layers, "elementwise_" + name)(x, y, axis)


def reduction(name, dim, g):
    return getattr(layers, "reduce_" + name)(g.floats(2, 3, 4), dim)


def released(selected):
    values, _ = selected
    values.stop_gradient = False
    return values


SAMPLES = {
    **{name: partial(unary, name, -7, 7) for name in ON_ALL_NUMBERS.split()},
    **{name: partial(unary, name, 0.1, 0.9) for name in ON_FRACTIONS.split()},
    **{
        f"{name}, {label}": partial(binary, name, *shapes)
        for name in BINARY
        for label, shapes in BROADCASTS.items()
    },
    **{
        f"reduce_{name}, {label}": partial(reduction, name, dim)
        for name in ("sum", "mean", "max", "min", "prod")
        for label, dim in REDUCED_AXES.items()
    },
    "approximate gelu": partial(unary, "gelu", -3, 3, approximate=True),
    "mish beyond its threshold": partial(unary, "mish", -3, 3, threshold=1),
    "soft_relu beyond its threshold": partial(unary, "soft_relu", -3, 3, threshold=1),
    "scaled hard_swish": partial(unary, "hard_swish", -3, 3, threshold=2, scale=5, offset=1),
    "softmax of columns": partial(unary, "softmax", -3, 3, axis=0),
    "log_softmax of columns": partial(unary, "log_softmax", -3, 3, axis=0),
    "reversed cumsum": partial(unary, "cumsum", -1, 1, axis=0, exclusive=True, reverse=True),
    "pow": partial(unary, "pow", 0.5, 2, factor=-1.5),
    "scale": partial(unary, "scale", -1, 1, scale=3, bias=2, bias_after_scale=False),
    "clip": partial(unary, "clip", -1, 1, min=-0.5, max=0.3),
    "clip_by_norm": partial(unary, "clip_by_norm", -1, 1, max_norm=1),
    "clip_by_norm within the norm": partial(unary, "clip_by_norm", -1, 1, max_norm=100),
    "cast": partial(unary, "cast", -1, 1, dtype="float64"),
    "increment": lambda g: layers.increment(g.floats(1), in_place=False),
    "sum": lambda g: layers.sum([x := g.floats(2, 3), g.floats(2, 3), x]),
    "dot": lambda g: layers.dot(g.floats(3, 4), g.floats(3, 4)),
    "addmm": lambda g: layers.addmm(g.floats(1, 5), g.floats(3, 4), g.floats(4, 5), 0.5, 2),
    "prelu": lambda g: [layers.prelu(g.floats(2, 3, 4), m) for m in ("all", "channel", "element")],
    "where": lambda g: layers.where(
        g.values([[1], [0], [0], [1]], "bool"), g.floats(4, 3), g.floats(1, 3)
    ),
    "maxout": lambda g: layers.maxout(g.floats(2, 6, 2, 2), 3),
    "topk": lambda g: released(layers.topk(g.floats(2, 3, 5), 2)),
    "argsort": lambda g: released(layers.argsort(g.floats(4, 3), axis=0, descending=True)),
}
