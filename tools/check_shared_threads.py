"""Fails unless the installed fluidc and PyTorch share their threads, in either order of import."""

import subprocess
import sys

PROGRAM = """
import os
import {}
import {}
import fluidc.torch

torch.set_num_threads(2)
layer, x = torch.nn.GRU(128, 128), torch.randn(50, 64, 128)
layer(x)
before = len(os.listdir("/proc/self/task"))
fluidc.torch.accelerate(layer)(x)
assert fluidc._kernels.threads.take_most_threads_run() == 2, "fluidc has not used two threads"
assert len(os.listdir("/proc/self/task")) == before, "fluidc has started threads of its own"
"""

for order in (("fluidc", "torch"), ("torch", "fluidc")):
    subprocess.run([sys.executable, "-I", "-c", PROGRAM.format(*order)], check=True)
    print(f"{order[0]} first: one set of threads")
