"""The latency of one streaming step, and how requests scale over threads.

Run it on an otherwise idle machine.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fluidc as fluid
from fluidc.bench.models import model_step
from fluidc.bench.sizes import WHOLE_MODELS


def microseconds(step, count=20000):
    marks = np.empty(count)
    for i in range(count):
        step()
        marks[i] = time.perf_counter()
    return np.percentile(1e6 * np.diff(marks[count // 10 :]), [50, 99])


def requests_a_second(steps, seconds=1.0):
    def serve(step):
        deadline, served = time.perf_counter() + seconds, 0
        while time.perf_counter() < deadline:
            step()
            served += 1
        return served

    with ThreadPoolExecutor(len(steps)) as pool:
        return sum(pool.map(serve, steps)) / seconds


def main():
    for name in ("stream_step", "stream_object", "voice_step"):
        median, slowest = microseconds(model_step(WHOLE_MODELS[name]))
        print(f"{name:16}median {median:.0f} µs, 99th percentile {slowest:.0f} µs")
    fluid.set_num_threads(1)
    for name in ("translate_beam", "generate", "voice_step", "stream_step"):
        pair = [model_step(WHOLE_MODELS[name]) for _ in range(2)]
        one, two = (max(requests_a_second(pair[:n]) for _ in range(2)) for n in (1, 2))
        print(f"{name:16}two threads serve {two / one:.2f} times as much as one")


if __name__ == "__main__":
    main()
