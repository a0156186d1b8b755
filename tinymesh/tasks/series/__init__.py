"""Tasks on regular series: seasonal profiles, features and baselines."""
