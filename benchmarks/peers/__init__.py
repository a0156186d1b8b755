"""Peer implementations in PyTorch and JAX. Each kernel has several variants, of which the fastest is reported."""
