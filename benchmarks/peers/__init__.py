"""The workloads on other frameworks: single layers in `*_layers`, whole models in `*_whole`.

An engine takes a workload and a thread count, and returns one step, or None if it lacks the model.
"""
