from fluidc import layers
from fluidc.fluid_api.layers.builder import emit


def number(g, value):
    return g.values([value], "int32")


def older_spellings(g):
    x = emit("reshape", {"X": g.floats(2, 6)}, shape=[0, 3, 1, 2])
    x = emit("unsqueeze", {"X": emit("squeeze", {"X": x}, axes=[2])}, axes=[0])
    return emit("flatten", {"X": emit("transpose", {"X": x}, axis=[3, 0, 1, 2])}, axis=2)


def as_numpy_does(g):
    """The operators that only other front ends use."""
    x = emit("reshape_to", {"X": g.floats(2, 3), "Sizes": [number(g, n) for n in (3, 1, -1)]})
    wide = emit("broadcast_to", {"X": x, "Sizes": [number(g, n) for n in (2, 1, 4, 1)]})
    taken = emit("take", {"X": wide, "Index": g.ints(2, 3, high=4)}, axis=2)
    inputs = {"Condition": g.values([[True, False]], "bool"), "X": taken, "Y": g.floats(3, 1)}
    return emit("select", inputs), emit("drop_axes", {"X": x}, axes=[1])


SAMPLES = {
    "as NumPy does": as_numpy_does,
    "reshape": lambda g: layers.reshape(g.floats(2, 3, 4), [number(g, 6), -1]),
    "squeeze": lambda g: layers.squeeze(layers.unsqueeze(g.floats(2, 1, 3), [0, -1]), [2]),
    "flatten": lambda g: layers.flatten(layers.transpose(g.floats(2, 3, 4), [-1, 0, 1]), 2),
    "older spellings": older_spellings,
    "concat": lambda g: layers.concat([g.floats(2, 3), g.floats(2, 1)], number(g, -1)),
    "split": lambda g: layers.split(g.floats(2, 6), [number(g, 1), -1, 2])[1:],
    "stack": lambda g: layers.stack([g.floats(2, 3), g.floats(2, 3)], -2),
    "unstack": lambda g: layers.unstack(g.floats(2, 3, 4), -1)[::2],
    "unstack a vector": lambda g: layers.unstack(g.floats(3), num=3),
    "slice": lambda g: g.floats(3, 4, 5)[1:, number(g, -1), :3],
    "strided slice": lambda g: g.floats(3, 4, 5)[::-1, 1, 4::-2],
    "one element": lambda g: g.floats(3, 4)[2, 1],
    "expand": lambda g: layers.expand(g.floats(2, 1, 3), [1, number(g, 4), 2]),
    "expand_as": lambda g: layers.expand_as(g.floats(2, 1), g.ints(4, 3, high=2)),
    "pad": lambda g: layers.pad(g.floats(2, 3), [1, 0, 2, 1], 0.5),
    "pad_constant_like": lambda g: layers.pad_constant_like(g.ints(3, 4, high=2), g.floats(2, 3)),
    "pad2d": lambda g: [
        layers.pad2d(g.floats(2, 3, 4, 3), [1, 2, 0, 2], mode, data_format=layout)
        for mode, layout in [("constant", "NCHW"), ("reflect", "NHWC"), ("edge", "NCHW")]
    ],
    "flip and roll": lambda g: layers.roll(layers.flip(g.floats(3, 4), [1]), [1, -3], [0, 1]),
    "triangles": lambda g: layers.tril(layers.triu(g.floats(2, 4, 4), -1), 1),
    "gather": lambda g: layers.gather(g.floats(3, 2, 2), g.values([2, 0, 2])),
    "index_select": lambda g: layers.index_select(g.floats(2, 3, 4), g.values([3, 0, 3]), -1),
    "gather_nd": lambda g: layers.gather_nd(g.floats(2, 3, 4), g.ints(5, 2, 2, high=2)),
    "scatter": lambda g: [
        layers.scatter(g.floats(4, 2), g.values([3, 0, 3]), g.floats(3, 2), overwrite=overwrite)
        for overwrite in (True, False)
    ],
    "scatter_nd_add": lambda g: layers.scatter_nd_add(
        g.floats(2, 3, 4), g.ints(6, 2, high=2), g.floats(6, 4)
    ),
    "multiplex": lambda g: layers.multiplex([g.floats(5, 2), g.floats(5, 2)], g.ints(5, 1, high=2)),
}
