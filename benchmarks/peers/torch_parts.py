"""PyTorch's modules with the shared weights, and the step that runs them."""

import itertools

import numpy as np
import torch
import weights
from torch import nn


def filled(module, arrays):
    """An array for each parameter, in the module's order. None is a bias that Fluid lacks."""
    with torch.no_grad():
        for parameter, array in zip(module.parameters(), arrays, strict=True):
            if array is None:
                parameter.requires_grad_(False).zero_()
            else:
                parameter.copy_(torch.from_numpy(array))
    return module


def embedding(name, rows, width):
    return filled(nn.Embedding(rows, width), [weights.weight(name, rows, width)])


def linear(name, inputs, outputs, bias=True):
    w, b = weights.dense(name, inputs, outputs)
    return filled(nn.Linear(inputs, outputs, bias), [w.T, b] if bias else [w.T])


def recurrent(module, *names, lstm=weights.lstm_cell):
    """With a name for each layer, or for each direction of each layer."""
    is_lstm = isinstance(module, nn.LSTM)
    read, order = (lstm, "ifco") if is_lstm else (weights.reset_after_gru, "ruc")
    input_weights = list(module.parameters())[::4]
    arrays = []
    for name, of_input in zip(names, input_weights, strict=True):
        gates = read(name, of_input.shape[1], module.hidden_size, order)
        arrays += [gates.of_input.T, gates.of_state.T, gates.input_bias, gates.state_bias]
    return filled(module, arrays)


def both_ways(name, layers):
    return [f"{name}.{layer}.{direction}" for layer in range(layers) for direction in range(2)]


def trained(modules):
    return [p for p in nn.ModuleList(modules).parameters() if p.requires_grad]


def adam(modules, epsilon):
    return torch.optim.Adam(trained(modules), 1e-3, eps=epsilon, fused=True)


def tensors(*arrays):
    return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]


def inference_step(forward, batches):
    batches = itertools.cycle(batches)

    def step():
        with torch.inference_mode():
            return forward(*next(batches))

    return step


def training_step(loss_of, batches, optimizer, largest_norm=None):
    batches = itertools.cycle(batches)

    def step():
        optimizer.zero_grad()
        loss = loss_of(*next(batches))
        loss.backward()
        if largest_norm:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], largest_norm)
        optimizer.step()
        return loss.detach()

    return step
