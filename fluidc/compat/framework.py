from fluidc.graph.variable import Parameter

__all__ = ["Parameter"]
