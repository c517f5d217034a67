"""Ready-made trainers, written on the public API and on the all-or-nothing saves of `io`."""
