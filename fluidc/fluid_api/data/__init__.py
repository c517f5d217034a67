"""Bringing batches to a program: readers, loaders and feeders."""
