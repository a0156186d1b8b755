"""Benchmarks of tinymesh against peer libraries. Data is simulated unless a city is named."""
