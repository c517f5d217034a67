"""Describing parameters and other state, and giving them their first values."""
