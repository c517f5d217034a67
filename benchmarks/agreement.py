"""Whether two engines compute the same thing.

An engine's step is a function that runs the next batch, and returns its outputs or its loss. The
check calls the very function that is timed.
"""

import numpy as np
from whole_sizes import CYCLE, Sizes

# Every batch, and then the first again, whose loss shows what all the updates did.
STEPS = CYCLE + 1
# As a share of the largest value. float32 sums in another order differ by a fraction of this.
TOLERANCE = 3e-5
# Rounding can decide a near tie in a decoder, and with it the rest of that one sequence.
OTHER_IDS = 0.05


class Disagreement(Exception):
    pass


def for_checking(w):
    # Optimizers add their epsilon in different places, which does not matter once it is this small.
    w = w._replace(epsilon=1e-12)
    if not isinstance(w, Sizes):
        return w
    # PyTorch's fast bidirectional LSTM reads the padding, so it is equal only on equal lengths.
    return w._replace(dropout=0.0, is_ragged=w.model != "speech_train")


def with_layout(step, to_fluid):
    """`to_fluid(result, step_number)` orders a result as fluidc does. It is never timed."""
    step.to_fluid = to_fluid
    return step


def batch_major(outputs, step_number):
    return np.asarray(outputs).swapaxes(0, 1)


def outputs_of(step, number):
    """Flat copies, since an engine may write its next results to the same place."""
    result = step()
    if hasattr(step, "to_fluid"):
        result = step.to_fluid(result, number)
    parts = result if isinstance(result, (list, tuple)) else [result]
    return [np.asarray(part).flatten() for part in parts]


def record(step):
    """For each output, its values in each step."""
    steps = [outputs_of(step, number) for number in range(STEPS)]
    return [[outputs[i] for outputs in steps] for i in range(len(steps[0]))]


def require_same(expected, got):
    """Of two records, the first from fluidc."""
    if len(expected) != len(got):
        raise Disagreement(f"it has {len(got)} outputs, and fluidc {len(expected)}")
    for output, (ours, theirs) in enumerate(zip(expected, got, strict=True), 1):
        if [a.size for a in ours] != [b.size for b in theirs]:
            raise Disagreement(f"output {output} has another size than in fluidc")
        if ours[0].dtype.kind == "i":
            _require_same_ids(np.concatenate(ours), np.concatenate(theirs), output)
        else:
            _require_close(ours, theirs, output)


def _require_same_ids(ours, theirs, output):
    if (share := np.mean(ours != theirs)) > OTHER_IDS:
        raise Disagreement(f"{share:.0%} of the ids in output {output} are not those of fluidc")


def _require_close(ours, theirs, output):
    allowed = TOLERANCE * max(np.abs(values).max() for values in ours)
    for number, (a, b) in enumerate(zip(ours, theirs, strict=True), 1):
        worst = np.abs(a - b).argmax()
        if not abs(a[worst] - b[worst]) <= allowed < np.inf:
            raise Disagreement(
                f"in step {number}, output {output} has {b[worst]:.7g} where fluidc has "
                f"{a[worst]:.7g}; at most {allowed:.1g} may lie between them"
            )


def require_fresh(step, steps_done):
    """OpenVINO can swallow an error and return its last outputs. Batches in a row always differ."""
    first, second = outputs_of(step, steps_done), outputs_of(step, steps_done + 1)
    if np.array_equal(first[0], second[0]):
        raise Disagreement("after it was timed, it returned the same outputs for two batches")
