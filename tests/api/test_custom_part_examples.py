"""The custom cell example, and custom parts that cannot be traced."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from tinygrad import nn

import tinymesh


@pytest.mark.parametrize(
    "read_value",
    [
        lambda inputs, _: inputs.sum().item(),
        lambda inputs, _: inputs.numpy().max(),
        lambda _, weight: weight.numpy().max(),
    ],
    ids=["input item", "input array", "weight array"],
)
def test_part_that_reads_a_tensor_value_during_tracing_is_rejected(task, read_value):
    class DataDependentHead(nn.Linear):
        def __call__(self, inputs):
            return super().__call__(inputs) * (1 if read_value(inputs, self.weight) > 1e30 else 2)

    with pytest.raises(tinymesh.InputError, match="has no value"):
        tinymesh.fit(task, "topology/true", head=DataDependentHead, steps=0)


def test_custom_cell_example_outperforms_its_controls(capsys, monkeypatch, tmp_path):
    example_path = Path(__file__).parents[2] / "examples/own_cell.py"
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(example_path))["result"]
    assert len(example_path.read_text().splitlines()) < 40
    assert "SIMULATED" in capsys.readouterr().out
    assert result.promoted
    assert np.isfinite(result.score("actor/true"))
    assert result.score("leaky/true") < 0.8 * min(result.score("leaky/reverse"), result.score("leaky/permuted"))
