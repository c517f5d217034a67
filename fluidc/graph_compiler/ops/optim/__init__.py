"""Updating parameters, and what happens to gradients on their way there."""
