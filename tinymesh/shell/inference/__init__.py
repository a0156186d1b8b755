"""Applying a fitted model to a log in bulk."""
