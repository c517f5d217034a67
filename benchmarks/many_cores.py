"""Estimate the training steps of the whole models on more cores than this machine has.

    python benchmarks/many_cores.py [--threads 8 32 64]

The work is divided as it would be for that many threads. Each part is then timed on one core, and
booked on the thread that would be free first. What runs outside the parts counts in full, and a
loop on n threads costs a meeting for each doubling of n. Shared memory bandwidth, and data that
moves between cores, are left out, so a real server will gain less.
"""

import argparse

from whole_fluid import fluidc_step
from whole_sizes import CYCLE, WHOLE_MODELS

import fluidc
from fluidc._kernels import threads

# Nanoseconds for two threads to start on a loop and to meet after it.
MEETING = 1500


def estimate(step, count):
    """Seconds a step: the best of three cycles."""

    def cycle():
        for _ in range(CYCLE):
            step()

    fluidc.set_num_threads(count)
    return min(threads.rehearse(cycle, MEETING) for _ in range(3)) / CYCLE


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 8, 32, 64])
    counts = parser.parse_args().threads
    print("| Model | 1 thread, ms | " + " | ".join(map(str, counts)) + " |")
    print("|---|" + "---:|" * (1 + len(counts)))
    for name in (name for name in WHOLE_MODELS if name.endswith("_train")):
        step = fluidc_step(WHOLE_MODELS[name], 1)
        alone = estimate(step, 1)
        gains = " | ".join(f"{alone / estimate(step, count):.1f}x" for count in counts)
        print(f"| `{name}` | {1e3 * alone:.1f} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
