"""Models with Python loops over time: eager, and under `torch.compile`, in alternating rounds.

python benchmarks/pytorch_loops.py [MODEL ...] [--backends fluidc inductor]

A training step includes Adam. Inductor needs a C++ compiler, and minutes for each model.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn


class Cells(nn.Module):
    """Two LSTM cells, called step by step."""

    shape = 32, 50, 16

    def __init__(self):
        super().__init__()
        self.lower, self.upper, self.head = (
            nn.LSTMCell(16, 64),
            nn.LSTMCell(64, 64),
            nn.Linear(64, 1),
        )

    def forward(self, x):
        below = above = None
        results = []
        for frame in x.unbind(1):
            below = self.lower(frame, below)
            above = self.upper(below[0], above)
            results.append(self.head(above[0]))
        return torch.cat(results, 1)


class StateSpace(nn.Module):
    """A selective scan, as in Mamba: each of 256 channels has a state of 16."""

    shape = 4, 100, 256

    def __init__(self):
        super().__init__()
        self.controls = nn.Linear(256, 256 + 2 * 16)
        self.decays = nn.Parameter(torch.rand(256, 16))

    def forward(self, x):
        intervals, into, out_of = self.controls(x).split([256, 16, 16], 2)
        intervals = nn.functional.softplus(intervals)
        state, results = x.new_zeros(len(x), 256, 16), []
        for t in range(x.shape[1]):
            interval = intervals[:, t, :, None]
            arrival = interval * x[:, t, :, None] * into[:, t, None]
            state = state * (-interval * self.decays).exp() + arrival
            results.append((state * out_of[:, t, None]).sum(2))
        return torch.stack(results, 1)


class LinearAttention(nn.Module):
    """Four heads, each with a fading matrix of 32 x 32."""

    shape = 4, 100, 128

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(128, 4 * 128)

    def forward(self, x):
        query, key, value, fade = self.project(x).unflatten(2, (4, 4, 32)).unbind(2)
        state, results = x.new_zeros(len(x), 4, 32, 32), []
        for t in range(x.shape[1]):
            news = key[:, t, :, :, None] * value[:, t, :, None]
            state = fade[:, t, :, :, None].sigmoid() * state + news
            results.append(torch.einsum("bhk,bhkv->bhv", query[:, t], state))
        return torch.stack(results, 1)


MODELS = {"cells": Cells, "state_space": StateSpace, "linear_attention": LinearAttention}


def step_of(model, backend, x, trains):
    model = copy.deepcopy(model)
    adam = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    forward = model if backend == "eager" else torch.compile(model, backend=backend)

    def step():
        with torch.set_grad_enabled(trains):
            loss = forward(x).square().mean()
        if trains:
            adam.zero_grad()
            loss.backward()
            adam.step()
        return loss.item()

    return step


def timed(step):
    begin = time.perf_counter()
    return step(), time.perf_counter() - begin


def compare(name, backends, trains):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = MODELS[name]()
    x = torch.randn(model.shape)
    steps = {backend: step_of(model, backend, x, trains) for backend in ["eager", *backends]}
    firsts = {backend: timed(step) for backend, step in steps.items()}
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(3):
        for backend, step in steps.items():
            best[backend] = min(best[backend], statistics.median(timed(step)[1] for _ in range(7)))
    line = f"{name:17}{'training' if trains else 'inference':10}eager {1e3 * best['eager']:.1f} ms"
    for backend in backends:
        loss, first = firsts[backend]
        torch.testing.assert_close(loss, firsts["eager"][0], rtol=1e-4, atol=0)
        line += f" | {backend} {best['eager'] / best[backend]:.1f}x, first step {first:.0f} s"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--backends", nargs="+", default=["fluidc"])
    args = parser.parse_args()
    for name in args.models:
        for trains in (True, False):
            compare(name, args.backends, trains)


if __name__ == "__main__":
    main()
