"""Fluid's running scores, such as accuracy over an epoch."""
