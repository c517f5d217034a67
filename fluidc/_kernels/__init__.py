"""Compiled kernels. They know arrays, and nothing of programs."""
