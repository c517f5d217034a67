"""The latency of one streaming step, and how requests scale over threads.

Run it on an otherwise idle machine.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from whole_fluid import fluidc_step
from whole_sizes import WHOLE_MODELS, reals

import fluidc as fluid
from fluidc import layers


def stream_step():
    """The model of `stream_step`, written over whole sequences and served by a Stream."""
    s, main, startup = WHOLE_MODELS["stream_step"], fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup):
        h = fluid.data("x", [-1, -1, s.features])
        for _ in range(2):
            h, _ = layers.rnn(layers.GRUCell(s.width), h)
        out = layers.fc(h, s.features, 2, act="sigmoid")
    fluid.Executor().run(startup)
    stream, feed = fluid.Stream(main, [out]), {"x": reals(0, 1, 1, s.features)}
    return lambda: stream.step(feed)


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
    steps = {name: fluidc_step(WHOLE_MODELS[name], 1) for name in ("stream_step", "voice_step")}
    for name, step in {**steps, "Stream.step": stream_step()}.items():
        median, slowest = microseconds(step)
        print(f"{name:16}median {median:.0f} µs, 99th percentile {slowest:.0f} µs")
    fluid.set_num_threads(1)
    for name in ("translate_beam", "generate", "voice_step", "stream_step"):
        pair = [fluidc_step(WHOLE_MODELS[name], 1) for _ in range(2)]
        one, two = (max(requests_a_second(pair[:n]) for _ in range(2)) for n in (1, 2))
        print(f"{name:16}two threads serve {two / one:.2f} times as much as one")


if __name__ == "__main__":
    main()
