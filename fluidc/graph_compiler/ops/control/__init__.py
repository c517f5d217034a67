"""Loops, branches, arrays, callbacks, and what gradients are put together with."""
