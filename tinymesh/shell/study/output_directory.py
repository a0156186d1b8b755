"""A study's output directory: written atomically, never overwritten by another study, and tested once.

Files are written to a staging directory, which one rename marks as complete. The next process to lock the output
directory finishes moving a complete set, and discards an incomplete one.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from toolz import dissoc

from tinymesh.fold.common.errors import FolderError
from tinymesh.shell.storage.atomic_write import write_atomically
from tinymesh.shell.storage.model_file import serialize_model
from tinymesh.shell.storage.schema import StoredModel
from tinymesh.shell.study.documents import encode_json, serialize_backtest, serialize_split
from tinymesh.shell.study.html_report import render_backtest_report, render_study_report
from tinymesh.shell.study.parquet import serialize_predictions
from tinymesh.shell.study.protocol import FORMAT_VERSION, StudyProtocol
from tinymesh.shell.study.results import BacktestResult, StudyResult

PROTOCOL_FILE = "protocol.json"
VALIDATION_FILE = "validation.json"
BACKTEST_FILE = "backtest.json"
MODEL_FILE = "model.safetensors"
PREDICTIONS_FILE = "predictions.parquet"
REPORT_FILE = "report.html"
TEST_MARKER_FILES = "test.json", BACKTEST_FILE
# Files are moved in this order, so that the test is marked as opened before any other file holds its scores.
RESULT_FILES = PROTOCOL_FILE, VALIDATION_FILE, *TEST_MARKER_FILES, MODEL_FILE, PREDICTIONS_FILE, REPORT_FILE
LOCK_FILE = ".lock"
STAGING_DIRECTORY = ".staging"
COMPLETE_DIRECTORY = ".complete"
IDENTITY_KEYS = "title", "arms", "seeds", "folds"
EARLIER_VERSIONS = range(1, FORMAT_VERSION)
ABSENT = sentinel("ABSENT")


def resolve_output_directory(out: str | Path | None, under: str | Path | None, protocol: StudyProtocol) -> Path | None:
    """Return `out`, or else a subdirectory of `under` that is named after `protocol`, or else None."""
    if out is not None:
        return Path(out)
    if under is None:
        return None
    slug = re.sub(r"[^a-z0-9]+", "-", str(protocol["title"]).lower())[:40]
    return Path(under, f"{slug}-{hashlib.sha256(encode_json(protocol)).hexdigest()[:8]}")


@contextmanager
def lock_output_directory(directory: Path, protocol: StudyProtocol) -> Iterator[None]:
    """Hold the lock of `directory`. Raise `FolderError` if it is locked, or if the study may not write to it."""
    if directory.exists() and not directory.is_dir():
        raise FolderError(f"out must be a directory, but {directory} is a file")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FolderError(f"another study is writing to {directory}: wait for it, or use another directory") from None
    try:
        recover_staged_files(directory)
        validate_existing_results(directory, protocol)
        (directory / STAGING_DIRECTORY).mkdir()
        yield
    finally:
        shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
        lock.release()


def recover_staged_files(directory: Path) -> None:
    """Move a complete set of staged files into `directory`, and delete an incomplete one."""
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
    complete_directory = directory / COMPLETE_DIRECTORY
    if complete_directory.is_dir():
        for path in list_result_files(complete_directory):
            path.replace(directory / path.name)
        shutil.rmtree(complete_directory)


def list_result_files(directory: Path) -> list[Path]:
    """Return the paths of the result files that exist in `directory`, in the order of `RESULT_FILES`."""
    return [directory / name for name in RESULT_FILES if (directory / name).exists()]


def read_protocol(directory: Path) -> StudyProtocol:
    """Return the protocol in `directory`, or an empty one if it is missing or malformed."""
    try:
        return dict(json.loads((directory / PROTOCOL_FILE).read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return {}


def validate_existing_results(directory: Path, protocol: StudyProtocol) -> None:
    """Raise `FolderError` unless `directory` has no results, or those of the same study with its test sealed."""
    if not list_result_files(directory):
        return
    protocol = json.loads(encode_json(protocol))
    stored_protocol = read_protocol(directory)
    if not stored_protocol:
        raise FolderError(f"{directory} holds a different study (result files with no protocol): use another directory")
    if is_same_study(stored_protocol, protocol):
        if any((directory / name).exists() for name in TEST_MARKER_FILES):
            raise FolderError(
                f"the test in {directory} was already opened, and is scored only once: see its JSON files"
            )
        if stored_protocol.get("format_version") in EARLIER_VERSIONS:
            return
    for key in (*protocol, *stored_protocol):
        if stored_protocol.get(key, ABSENT) != protocol.get(key, ABSENT):
            raise FolderError(
                f"{directory} holds a different study (the protocols differ in {key}): use another directory"
            )


def is_same_study(stored_protocol: StudyProtocol, protocol: StudyProtocol) -> bool:
    """Return whether two protocols, of any format version, have the same arms, seeds and data.

    Releases may parse the same files into different arrays, so equal file checksums or equal content hashes suffice.
    """
    sources = protocol.get("sources")
    has_checksums = isinstance(sources, Mapping) and None not in sources.values()
    has_same_files = has_checksums and stored_protocol.get("sources") == sources
    keys = IDENTITY_KEYS if has_same_files else (*IDENTITY_KEYS, "content_sha256")
    has_same_counts = count_resolved_rows(stored_protocol) == count_resolved_rows(protocol)
    return has_same_counts and all(stored_protocol.get(key) == protocol.get(key) for key in keys)


def count_resolved_rows(protocol: Mapping[str, Any]) -> dict[str, int]:
    """Return the counts of `protocol` that no release changes: events, nodes, and each split's uncensored labels."""
    censored = protocol.get("censored", {})
    resolved = {name: count - censored.get(name, 0) for name, count in protocol.get("splits", {}).items()}
    return {**resolved, **dissoc(protocol.get("population", {}), "targets")}


def publish_study(directory: Path, result: StudyResult) -> None:
    """Write the files of `result` to `directory`, whose lock the caller holds."""
    files = {f"{split.name}.json": encode_json(serialize_split(result, split)) for split in result.scored_splits}
    if result.protocol["own_parts"]:
        validate_reproduced_results(directory, files[VALIDATION_FILE])
    files[PROTOCOL_FILE] = encode_json(result.protocol)
    files[REPORT_FILE] = render_study_report(result).encode()
    files[PREDICTIONS_FILE] = serialize_predictions([result], has_fold_column=False)
    if (model := result.best_model) is not None:
        files[MODEL_FILE] = serialize_model(StoredModel(model))
    commit_files(directory, files)


def validate_reproduced_results(directory: Path, validation_content: bytes) -> None:
    """Check that a rerun has the stored validation results, since a protocol cannot hold the code of custom parts."""
    path = directory / VALIDATION_FILE
    stored_content = path.read_bytes() if path.exists() else b""
    if stored_content and json.loads(stored_content)["format_version"] in EARLIER_VERSIONS:
        return
    if stored_content and stored_content != validation_content:
        raise FolderError(
            f"{directory} holds a different study (its custom parts gave other results): use another directory"
        )


def publish_backtest(directory: Path, result: BacktestResult) -> None:
    """Write the files of `result` to `directory`, whose lock the caller holds."""
    files = {
        PROTOCOL_FILE: encode_json(result.protocol),
        BACKTEST_FILE: encode_json(serialize_backtest(result)),
        PREDICTIONS_FILE: serialize_predictions(result.outcomes, has_fold_column=True),
        REPORT_FILE: render_backtest_report(result).encode(),
    }
    commit_files(directory, files)


def commit_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write all of `files` to `directory`, or none. Files of an earlier format are first copied to a subdirectory."""
    for name, content in files.items():
        write_atomically(directory / STAGING_DIRECTORY / name, content)
    if (version := read_protocol(directory).get("format_version")) in EARLIER_VERSIONS:
        for path in list_result_files(directory):
            write_atomically(directory / f"version-{version}" / path.name, path.read_bytes())
    (directory / STAGING_DIRECTORY).rename(directory / COMPLETE_DIRECTORY)
    recover_staged_files(directory)
