"""The results of a model: predictions, explanations and plots."""
