"""The training loop, and the helpers that a training script needs."""
