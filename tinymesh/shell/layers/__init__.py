"""The compiled replay as standalone layers, on NumPy arrays and tinygrad tensors."""
