"""PyTorch's operations as a pure graph, which `scan` and the backend both build and run.

tracing, memory   a call of PyTorch's as ATen operations, without aliases or writes
operations        the table: each ATen operation in the few `primitives`
stepping          a loop's step, divided into what runs before, in and after the loop
programs          a graph as fluidc's parts, and PyTorch's operations between them
"""
