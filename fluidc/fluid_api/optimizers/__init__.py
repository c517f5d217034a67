"""Everything around the loss: gradients, optimizers, initializers, clipping and metrics."""
