"""A cell made from a function, and the loop that `scan` must agree with."""

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from fluidc.torch import scan


class Cell(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.gain = step, 0.3
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(8, 16, bias=False), nn.LayerNorm(16)
        self.vector, self.memory = nn.Parameter(torch.randn(4)), torch.randn(3, 5, 4)

    def forward(self, x, h):
        return self.step(self, x, h)


def by_hand(cell, x, state, lengths, reverse=False):
    outputs = []
    for time in range(len(x))[:: -1 if reverse else 1]:
        result, running = cell(x[time], state), (torch.tensor(lengths) > time)[:, None]
        has_output = len(tree_leaves(result)) > len(tree_leaves(state))
        output, new = result if has_output else (tree_leaves(result)[0], result)
        state = tree_map(lambda a, b, running=running: torch.where(running, a, b), new, state)
        outputs.append(tree_map(lambda y, running=running: y * running, output))
    return tree_map(lambda *ys: torch.stack(ys), *outputs[:: -1 if reverse else 1]), state


def assert_agree(cell, state, lengths=None, reverse=False, order=1):
    x, results = torch.randn(6, 3, 4, requires_grad=True), []
    sources = [x, *(s.requires_grad_() for s in tree_leaves(state)), *cell.parameters()]
    for result in (
        scan(cell, x, state, lengths, reverse=reverse),
        by_hand(cell, x, state, lengths or [6] * 3, reverse),
    ):
        found = tree_leaves(result)
        for remaining in reversed(range(order)):
            loss = sum(y.sin().sum() for y in found)
            found = torch.autograd.grad(
                loss, sources, create_graph=remaining > 0, materialize_grads=True
            )
        results.append([result, found])
    assert_close(*results, rtol=1e-8, atol=1e-9)
