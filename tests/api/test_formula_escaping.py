"""Delimited output escapes ids that a spreadsheet would evaluate as formulas."""

import pandas as pd
import pytest

from tests.synthetic_logs import simulate_shuttles

FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)"]
LITERALS = ["s0", "-3", "+1.5", "a=b"]


@pytest.fixture(scope="module")
def predictions(model):
    return model.predict(
        pd.DataFrame(simulate_shuttles())[:8].assign(stop=FORMULAS + LITERALS, trip=FORMULAS + LITERALS)
    )


@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".tsv", "\t")])
def test_delimited_output_escapes_formulas(predictions, tmp_path, suffix, separator):
    path = tmp_path / f"predictions{suffix}"
    predictions.write(path)
    table = pd.read_csv(path, sep=separator, dtype=str)
    expected = [f"'{formula}" for formula in FORMULAS] + LITERALS
    assert table.node.tolist() == expected
    assert table.actor.tolist() == expected


def test_parquet_output_is_not_escaped(predictions, tmp_path):
    predictions.write(tmp_path / "predictions.parquet")
    assert pd.read_parquet(tmp_path / "predictions.parquet").node.tolist() == FORMULAS + LITERALS
