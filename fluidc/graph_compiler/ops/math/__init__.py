"""Arithmetic on elements, along axes and between matrices."""
