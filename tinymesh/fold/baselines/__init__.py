"""Baseline forecasts, which need no gradient training."""
