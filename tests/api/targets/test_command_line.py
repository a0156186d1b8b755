"""The `--target` option of the command line."""

import json

import pytest

from tests.api.conftest import OPTIONS
from tests.api.targets.helpers import simulate_two_lines
from tests.synthetic_logs import format_csv


@pytest.fixture
def events_path(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text(format_csv(simulate_two_lines().to_dict("list")))
    return path


def test_arrival_study_writes_report_and_model(command, events_path, tmp_path):
    output_directory = tmp_path / "study"
    training_options = ("--known-at", "known", "--seeds", "0", "--set", "steps=150", "--set", "batch=256")
    target_options = ("--target", "arrival", "--ahead", "1,3")
    exit_status, stdout, _ = command(
        "study", events_path, *OPTIONS, *training_options, *target_options, "--out", output_directory
    )
    assert exit_status == 0
    assert [arm for arm in ("running", "usual", "actor/true", "actor/memoryless") if arm not in stdout] == []
    assert json.loads((output_directory / "protocol.json").read_text())["quantity"]["max_gap"] is None
    report = (output_directory / "report.html").read_text()
    assert "3 ahead" in report
    assert "Error by how long it took" in report
    _, stdout, _ = command("predict", output_directory / "model.safetensors", events_path)
    assert stdout.splitlines()[1].startswith("s1,")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((*OPTIONS, "--every", "5"), "--every has no effect"),
        (("--time", "time", "--node", "stop", "--target", "node"), "name an actor column"),
        ((*OPTIONS, "--target", "wait", "--every", "0.5"), "whole number of the log's ticks"),
    ],
)
def test_options_incompatible_with_target_are_rejected(cli_error, events_path, options, message):
    assert message in cli_error("study", events_path, *options)
