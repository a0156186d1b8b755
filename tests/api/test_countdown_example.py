"""The countdown example, on a simulated feed and on the MBTA's."""

import runpy
import sys
from pathlib import Path

import pytest

import tinymesh

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/countdown.py"

pytestmark = pytest.mark.filterwarnings("ignore:.*never beat step 0")


def test_example_runs_on_a_simulated_feed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["countdown.py"])
    runpy.run_path(str(EXAMPLE_PATH))
    output = capsys.readouterr().out
    assert "SIMULATED" in output
    assert "tinymesh's median" in output


def test_example_outperforms_the_signs_on_the_real_feed(data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["countdown.py", str(data("mbta-countdown") / "mbta-countdown")])
    namespace = runpy.run_path(str(EXAMPLE_PATH))
    output = capsys.readouterr().out
    assert "53,752" in output
    assert "MAE  48.2 s, benchmark 93.0%" in output
    true_waits = namespace["queries"]["truth"]
    forecasts = namespace["forecasts"]
    median_mae, _ = tinymesh.countdown_scores(true_waits, forecasts["q50"])
    _, best_benchmark = tinymesh.countdown_scores(true_waits, forecasts[namespace["best"]])
    assert median_mae < 48.2
    assert best_benchmark >= 0.95
