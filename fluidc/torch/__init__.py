"""PyTorch's recurrent layers, and cells of your own, on fluidc's engine. See docs/pytorch.md."""

from fluidc.torch.cells import as_cell
from fluidc.torch.classes import GRU, LSTM, RNN
from fluidc.torch.conversion import accelerate, report, restore
from fluidc.torch.scanning import scan

__all__ = ["GRU", "LSTM", "RNN", "accelerate", "as_cell", "report", "restore", "scan"]
