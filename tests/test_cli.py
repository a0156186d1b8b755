"""Options of the command line that reach the table readers."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

EVENTS_PATH = Path(__file__).parent.parent / "examples/simulated_departures.csv"


@pytest.fixture
def study_arguments(tmp_path):
    """A study whose events, edges and timetable are in cp1250."""
    events_path = tmp_path / "events.csv"
    events_path.write_text(EVENTS_PATH.read_text("utf-8").replace("s1", "Łódź"), "cp1250")
    edges_path = tmp_path / "edges.csv"
    edges_path.write_text("source,target\ns0,Łódź\n", "cp1250")
    table_options = "--time", "time", "--node", "stop", "--edges", edges_path, "--timetable", events_path
    return "study", events_path, *table_options, "--arms", "plan", "--out", tmp_path / "out"


def test_encoding_applies_to_every_table(command, study_arguments, tmp_path):
    assert command(*study_arguments, "--encoding", "cp1250")[0] == 0
    assert "Łódź" in pq.read_table(tmp_path / "out/predictions.parquet")["node"].to_pylist()


@pytest.mark.parametrize(("options", "message"), [((), "--encoding"), (("--encoding", "unknown"), "'unknown'")])
def test_wrong_encoding_is_a_user_error(cli_error, study_arguments, options, message):
    assert message in cli_error(*study_arguments, *options)
