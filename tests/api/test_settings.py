"""Settings on the command line."""

import numpy as np
import pytest

import tinymesh
from tests.api.conftest import OPTIONS


def test_command_line_parses_each_setting_by_its_type(command, csv, task, tmp_path):
    settings = "--set", "anneal=false", "--set", "steps=1e2", "--set", "actor-batch=256"
    status, _, _ = command("fit", csv, *OPTIONS, *settings, "--out", tmp_path / "model")
    assert status == 0
    curve = tinymesh.load(tmp_path / "model").curve
    assert curve == tinymesh.fit(task, steps=100, batch=np.int64(256), anneal=False).curve
    assert curve != tinymesh.fit(task, steps=100, batch=np.int64(256), anneal=True).curve


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("batch=None", "batch must be an integer"),
        ("anneal=maybe", "anneal must be true or false"),
        ("memory_steps=5", "memory_steps has no effect"),
        ("seed=5", "unknown setting 'seed'"),
        ("steps", "invalid setting value"),
    ],
)
def test_invalid_setting_gives_a_one_line_error_and_no_output(cli_error, csv, tmp_path, setting, message):
    assert message in cli_error("fit", csv, *OPTIONS, "--set", setting, "--out", tmp_path / "model")
    assert not (tmp_path / "model").exists()
