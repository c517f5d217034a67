"""The loop compiler: the body of a `scan` becomes a list of kernel calls that native code runs.

    lowering -> fusions -> gradient -> fusions -> layout -> _kernels.loop

It takes any body that treats the rows of a batch independently. GRUs and LSTMs are no special
case: they are bodies in which `fusions` finds more to merge.
"""
