"""Layers of neural networks, their losses and their measures."""
