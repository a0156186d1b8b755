"""Predictive distributions: how a head's outputs are trained, decoded and scored."""
