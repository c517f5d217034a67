"""What an operator's mathematics is written in, once, for every way of running it.

A primitive has a C kernel, a NumPy twin and a gradient. A formula is a Python function that calls
primitives, and what it does depends on what it is given:

    arrays   it computes the result
    Taped    it computes the result, and keeps what the gradient needs
    Terms    it lists the kernel calls that do the same to one row of a batch
"""
