"""The models of `tests/fixtures/pytorch/`. `record(FILE)` saves them with the fluidc at hand."""

import torch
from torch import nn

import fluidc.torch


class Wider(nn.LSTM):
    def __init__(self, size):
        super().__init__(size, 2 * size)


class Derived(fluidc.torch.GRU):
    pass


def record(file):
    torch.manual_seed(0)
    layers = {
        "gru": fluidc.torch.accelerate(nn.GRU(3, 2)),
        "int8": fluidc.torch.accelerate(nn.LSTM(3, 2), "int8"),
        "made": fluidc.torch.RNN(3, 2, nonlinearity="relu"),
        "wider": fluidc.torch.accelerate(Wider(3), "int8"),
        "derived": Derived(3, 2),
    }
    x = torch.randn(4, 2, 3)
    with torch.no_grad():
        outputs = {name: layer(x)[0] for name, layer in layers.items()}
    torch.save({"model": nn.ModuleDict(layers), "x": x, "outputs": outputs}, file)
