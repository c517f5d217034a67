"""Ready-made trainers and the command line, written on the public API."""
