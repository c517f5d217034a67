"""Small float64 programs whose gradients test_gradients.py checks by finite differences.

Each module has `SAMPLES`, which maps a name to `function(given) -> outputs`.
"""
