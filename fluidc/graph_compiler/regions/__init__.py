"""The compiler: the body of a loop or a map becomes a list of kernel calls that native code runs.

    row rules -> gates -> sums -> gradient -> sums -> layout -> _kernels.launch

It takes any body that treats the rows of a batch independently. GRUs and LSTMs are no special
case: they are bodies in which `gates` finds more to merge.
"""
