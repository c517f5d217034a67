"""Operators on sequences: LoD tensors, tagging, speech and decoding."""
