"""Which of several equal scores wins in the LoD beam search and in Viterbi decoding."""

import numpy as np
from harness import case, ints
from lod_builders import Bench


@case
def beam_search_among_equal_scores(fluid):
    bench, outputs, lengths = Bench(fluid), {}, ([3, 0, 2, 4], [1] * 9)
    pre_ids = bench.given("pre_ids", ints("pre_ids", (9, 1), 4), *lengths)
    pre_scores = bench.given("pre_scores", np.ones((9, 1)), *lengths, dtype="float32")
    scores = bench.given("scores", ints("scores", (9, 5), 3), *lengths, dtype="float32")
    for size in (1, 2, 5, 12):
        outputs[f"ids{size}"], outputs[f"scores{size}"] = fluid.layers.beam_search(
            pre_ids, pre_scores, None, scores, beam_size=size, end_id=1
        )
    return bench.forward(**outputs)


@case
def viterbi_among_equal_paths(fluid):
    bench, outputs = Bench(fluid), {}
    for tags in (3, 8, 17, 49):
        weights = fluid.layers.create_parameter([tags + 2, tags], "float32", name=f"w{tags}")
        fluid.layers.assign(ints("w", (tags + 2, tags), 2, dtype="float32"), weights)
        emission = bench.given(f"x{tags}", ints("x", (20, tags), 2), [12, 1, 7], dtype="float32")
        outputs[f"path{tags}"] = fluid.layers.crf_decoding(emission, fluid.ParamAttr(weights.name))
    return bench.forward(**outputs)
