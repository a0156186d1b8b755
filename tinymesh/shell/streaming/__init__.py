"""Event-by-event inference on the pure fold.

A stream's state is one immutable value. The classes here hold only the model and scratch buffers, and map a state to
the next one, so the caller commits an update with one assignment.
"""
