"""Training: model specs, datasets, and the one training loop."""
