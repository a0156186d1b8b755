"""Forecast metrics and the block bootstrap."""

import math

import numpy as np
import pytest

from tinymesh.fold.evaluation.class_metrics import SliceLoss, score_classes
from tinymesh.fold.evaluation.metrics import Forecast, Slicing, bootstrap_gain
from tinymesh.fold.evaluation.numeric_metrics import score_numbers

SLICINGS = {"category": Slicing(np.array([0, 0, 0, 1]), ("a", "b", "absent"))}


def test_numeric_metrics_exclude_queries_without_a_prediction():
    scores = score_numbers(Forecast(np.array([1.0, -3, np.nan, 8])), np.zeros(4), SLICINGS, "category")
    assert scores.mae == 4
    assert scores.macro_mae == 5
    assert scores.median_error == 3
    assert scores.coverage == 0.75
    assert scores.non_positive == 1
    assert scores.rmse == pytest.approx(math.sqrt(74 / 3))
    assert list(scores.slices["category"]) == ["a", "b"]


def test_class_metrics_exclude_queries_without_a_prediction():
    probabilities = np.array([[0.75, 0.25], [0.75, 0.25], [np.nan, np.nan], [0.25, 0.75]], np.float32)
    scores = score_classes(Forecast.from_probabilities(probabilities), np.array([0.0, 1, 0, 1]), SLICINGS, "category")
    assert scores.coverage == 0.75
    assert scores.accuracy == pytest.approx(2 / 3)
    assert scores.log_loss == pytest.approx(-math.log(0.75 * 0.25 * 0.75) / 3)
    assert scores.auc == 0.75
    assert scores.slices["category"]["b"] == SliceLoss(1, pytest.approx(-math.log(0.75)), 1.0)


def test_block_bootstrap_interval_widens_with_autocorrelated_errors():
    errors = np.random.default_rng(0).normal(5, 1, 2400)
    labels = np.zeros(2400)
    independent = bootstrap_gain([Forecast(labels)], "rival", [Forecast(errors)], labels, "mae")
    autocorrelated = bootstrap_gain([Forecast(labels)], "rival", [Forecast(np.sort(errors))], labels, "mae")
    assert independent.mean == pytest.approx(errors.mean())
    assert independent.low < independent.mean < independent.high
    assert independent.high - independent.low == pytest.approx(2 * 1.96 / math.sqrt(2400), rel=0.35)
    assert autocorrelated.high - autocorrelated.low > 5 * (independent.high - independent.low)
