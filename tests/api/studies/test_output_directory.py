"""Locking, crash recovery and reuse of an output directory."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest

import tinymesh
from tests.api.conftest import COLUMNS
from tests.api.studies.helpers import list_entries, read_files
from tests.synthetic_logs import simulate_shuttles
from tinymesh.fold import FolderError
from tinymesh.shell.study import output_directory

# Five files are staged, the staging directory is renamed, and five files are moved.
RENAME_COUNT = 11
COMMIT_RENAME_COUNT = 6


class SimulatedCrash(BaseException):
    pass


@pytest.fixture(autouse=True)
def stub_report(monkeypatch):
    """A constant report, since drawing the charts takes most of the time of a study of baselines."""
    monkeypatch.setattr(output_directory, "render_study_report", lambda result: "report")


def run_baseline_study(task, directory, **options):
    return tinymesh.study(task, arms="temporal", out=directory, **options)


def crash_study(task, directory, rename_count):
    """Run a study until it has done `rename_count` renames, and return a snapshot of `directory` at that moment."""
    snapshot_directory = directory.with_name("snapshot")
    counter = count()

    def wrap_rename(rename):
        def rename_or_crash(*arguments):
            if next(counter) == rename_count:
                shutil.copytree(directory, snapshot_directory)
                raise SimulatedCrash
            return rename(*arguments)

        return rename_or_crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(Path, "replace", wrap_rename(Path.replace))
        patch.setattr(Path, "rename", wrap_rename(Path.rename))
        run_baseline_study(task, directory, test=True)
    return snapshot_directory


@pytest.mark.parametrize("rename_count", range(RENAME_COUNT))
def test_crash_leaves_no_partial_file_and_no_unmarked_test_scores(task, tmp_path, rename_count):
    expected_files = read_files(run_baseline_study(task, tmp_path / "complete", test=True).folder)
    directory = crash_study(task, tmp_path / "out", rename_count)
    files = read_files(directory)
    assert files.items() <= expected_files.items()
    assert "test.json" in files or files.keys().isdisjoint({"predictions.parquet", "report.html"})

    if rename_count < COMMIT_RENAME_COUNT:
        run_baseline_study(task, directory, test=True)
    else:
        with pytest.raises(FolderError, match="already opened"):
            run_baseline_study(task, directory, test=True)
    assert read_files(directory) == expected_files
    assert list_entries(directory) == set(expected_files)


def test_locked_directory_is_rejected(task, tmp_path):
    with (
        output_directory.lock_output_directory(tmp_path, {}),
        pytest.raises(FolderError, match="another study is writing"),
    ):
        run_baseline_study(task, tmp_path)


def test_result_file_without_protocol_is_not_overwritten(task, tmp_path):
    (tmp_path / "report.html").write_text("unrelated")
    with pytest.raises(FolderError, match="different study"):
        run_baseline_study(task, tmp_path)
    assert read_files(tmp_path) == {"report.html": b"unrelated"}
    assert list_entries(tmp_path) == {"report.html"}


@pytest.mark.parametrize(
    ("run_first", "run_second"), [(tinymesh.study, tinymesh.backtest), (tinymesh.backtest, tinymesh.study)]
)
def test_study_and_backtest_do_not_overwrite_each_other(task, tmp_path, run_first, run_second):
    files = read_files(run_first(task, arms="temporal", out=tmp_path).folder)
    with pytest.raises(FolderError, match="the protocols differ in folds"):
        run_second(task, arms="temporal", out=tmp_path)
    assert read_files(tmp_path) == files


def downgrade_to_version_1(directory, **protocol_overrides):
    """Rewrite the JSON files of `directory` as release 0.1.0 wrote them, and return the content of all files."""
    for path in directory.glob("*.json"):
        document = json.loads(path.read_text()) | {"format_version": 1}
        if path.name == "protocol.json":
            del document["own_parts"]
            document |= {"head": None, "workers": 2, "quantity": {"kind": "gap", "max_gap": None}} | protocol_overrides
        path.write_text(json.dumps(document))
    return read_files(directory)


@pytest.mark.parametrize("has_source_file", [False, True])
def test_sealed_version_1_directory_is_tested_once_and_archived(task, csv, tmp_path, has_source_file):
    protocol_overrides = {}
    if has_source_file:
        task = tinymesh.next_gap(tinymesh.read_events(csv, **COLUMNS))
        protocol_overrides["content_sha256"] = "the hash of other arrays"
    directory = run_baseline_study(task, tmp_path / "out").folder
    version_1_files = downgrade_to_version_1(directory, **protocol_overrides)
    run_baseline_study(task, directory)
    run_baseline_study(task, directory, test=True)
    assert read_files(directory / "version-1") == version_1_files
    assert json.loads((directory / "test.json").read_text())["format_version"] == 3
    with pytest.raises(FolderError, match="already opened"):
        run_baseline_study(task, directory, test=True)


@pytest.mark.parametrize(
    ("is_tested", "arm", "changed_columns", "message"),
    [
        (False, "persistence", {}, "different study"),
        (False, "temporal", {"line": ["green"] * 900}, "different study"),
        (True, "temporal", {}, "already opened"),
    ],
    ids=["other arm", "other data", "already tested"],
)
def test_version_1_directory_is_not_overwritten(task, tmp_path, is_tested, arm, changed_columns, message):
    files = downgrade_to_version_1(run_baseline_study(task, tmp_path, test=is_tested).folder)
    second_task = tinymesh.next_gap(tinymesh.read_events(simulate_shuttles() | changed_columns, **COLUMNS))
    with pytest.raises(FolderError, match=message):
        tinymesh.study(second_task, arms=arm, out=tmp_path, test=True)
    assert read_files(tmp_path) == files
