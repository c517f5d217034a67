from fluidc.fluid_api.layers.builder import emit

SAMPLES = {
    "sum over ranks": lambda g: emit("join_ranks", {"X": g.floats(3)}),
    "mean over ranks": lambda g: emit("join_ranks", {"X": g.floats(1), "Weight": g.values([4])}),
}
