"""Forecast evaluation: splits, metrics, conformal intervals, model selection and the leakage audit."""
