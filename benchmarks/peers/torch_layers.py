"""The recurrent layers on PyTorch, eager or compiled."""

import numpy as np
import torch
import weights
from agreement import batch_major, with_layout
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from workloads import (
    CLASSES,
    VOCABULARY,
    attended_memory,
    dense_batches,
    initial_states,
    ragged_batches,
)

from peers.torch_parts import (
    adam,
    both_ways,
    embedding,
    filled,
    inference_step,
    linear,
    recurrent,
    tensors,
    training_step,
)


def tagger(w):
    n = w.width
    embed, head = embedding("table", VOCABULARY, n), linear("head", 2 * n, CLASSES)
    net = recurrent(nn.GRU(n, n, num_layers=2, bidirectional=True), *both_ways("gru", 2))
    batches = []
    for words, tags, lengths in ragged_batches(w):
        pairs = torch.tensor(np.stack([words, tags], 1)).split(lengths.tolist())
        batches.append([pack_sequence(pairs, enforce_sorted=False)])

    def forward(packed):
        return head(net(packed._replace(data=embed(packed.data[:, 0])))[0].data)

    def loss(packed):
        return functional.cross_entropy(forward(packed), packed.data[:, 1])

    def unpacked(scores, number):
        (packed,) = batches[number % len(batches)]
        return torch.cat(unpack_sequence(packed._replace(data=scores)))

    if w.train:
        return training_step(loss, batches, adam([embed, net, head], w.epsilon))
    return with_layout(inference_step(forward, batches), unpacked)


def normalised_cell(w):
    n = w.width
    halves = [weights.weight(f"mix.w_{source}", n, 2 * n) for source in ("input", "state")]
    mix = filled(nn.Linear(2 * n, 2 * n), [np.vstack(halves).T, weights.weight("mix.b", 2 * n)])
    normalise = filled(nn.LayerNorm(2 * n), weights.layer_norm("norm", 2 * n))

    def net(x, initial):
        h, outputs = torch.zeros(w.batch, n) if initial is None else initial[0], []
        for row in x:
            gate, candidate = normalise(mix(torch.cat([row, h], 1))).chunk(2, 1)
            h = torch.lerp(candidate.tanh(), h, gate.sigmoid())
            outputs.append(h)
        return torch.stack(outputs), h

    return net, [mix, normalise]


def attending_cell(w):
    n, source = w.width, torch.tensor(attended_memory(w))
    project, cell = linear("memory", n, n), recurrent(nn.GRUCell(2 * n, n), "cell")

    def net(x, initial):
        h = torch.zeros(w.batch, n) if initial is None else initial[0]
        outputs, memory = [], project(source)
        for row in x:
            shares = torch.bmm(h[:, None], memory.transpose(1, 2)).softmax(-1)
            h = cell(torch.cat([row, torch.bmm(shares, memory)[:, 0]], 1), h)
            outputs.append(h)
        return torch.stack(outputs), h

    return net, [project, cell]


def built_in(w):
    net = recurrent((nn.LSTM if w.model == "lstm" else nn.GRU)(w.width, w.width), "cell")
    return net, [net]


WRITTEN_IN_PYTHON = {"custom": normalised_cell, "attending_cell": attending_cell}


def torch_step(w, threads, fuse=lambda function: function):
    torch.set_num_threads(threads)
    if w.model == "tagger":
        return tagger(w)
    net, modules = WRITTEN_IN_PYTHON.get(w.model, built_in)(w)
    head = linear("head", w.width, CLASSES)
    states = [torch.tensor(state)[None] for state in initial_states(w).values()]
    initial = states[0] if len(states) == 1 else tuple(states) or None
    batches = [tensors(x.swapaxes(0, 1), y) for x, y in dense_batches(w)]

    @fuse
    def forward(x, y):
        outputs = net(x, initial)[0]
        return functional.cross_entropy(head(outputs.mean(0)), y) if w.train else outputs

    if w.train:
        return training_step(forward, batches, adam([*modules, head], w.epsilon))
    return with_layout(inference_step(forward, batches), batch_major)


def compiled_step(w, threads):
    """Only for cells written in Python: torch.compile leaves nn.GRU and nn.LSTM as they are."""
    return torch_step(w, threads, torch.compile) if w.model in WRITTEN_IN_PYTHON else None
