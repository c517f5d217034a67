from fluidc.compat import core, framework

__all__ = ["core", "framework"]
