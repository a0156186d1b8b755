"""The HTML report of a study."""

import html
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import FAST_TRAINING, fill_censored
from tests.synthetic_logs import simulate_shuttles

INJECTION_NAMES = ["<script>document.title='owned'</script>$x^{$", "x'); DROP TABLE t;--"]
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HEADINGS = [
    "Decision.",
    "Arms against baselines",
    "The gate",
    "by slice and by hour",
    "One node",
    "Calibration",
    "Learning curves",
    "Masks and provenance",
]


@pytest.fixture(scope="module")
def injection_study(tmp_path_factory):
    """A study whose node, category, arm, column and path names contain HTML, SQL and quotes."""
    events = pd.DataFrame(simulate_shuttles(stops=2)).rename(columns={"time": 'my "time"'})
    events["stop"] = events.stop.map(dict(zip(["s0", "s1"], INJECTION_NAMES, strict=True)))
    events["line"] = INJECTION_NAMES[0]
    directory = tmp_path_factory.mktemp("injection") / 'it\'s an "out" directory'
    path = directory.with_name("o'clock events.csv")
    events.to_csv(path, index=False)
    task = tinymesh.next_gap(tinymesh.read_events(path, time='my "time"', node="stop", actor="trip", category="line"))
    task = task.with_arm(INJECTION_NAMES[0], fill_censored(task) + 500)
    return tinymesh.study(task, arms="actor/true", seeds=[0, 1], out=directory, **FAST_TRAINING)


@pytest.fixture(scope="module")
def page(injection_study):
    return (injection_study.folder / "report.html").read_text()


def test_parquet_preserves_node_names(injection_study):
    assert set(pd.read_parquet(injection_study.folder / "predictions.parquet").node) == set(INJECTION_NAMES)


def test_report_escapes_user_text(page):
    assert "<script" not in page
    assert INJECTION_NAMES[0] in html.unescape(page)


def test_report_references_no_external_resource(page):
    assert not re.search(r'(src|href)="(?!#)|url\((?!#)', page)


def test_notebook_iframe_contains_report(injection_study, page):
    assert html.unescape(re.search('srcdoc="([^"]*)"', injection_study._repr_html_())[1]) == page


def test_report_renders_in_chromium(injection_study, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    flags = [*CHROMIUM_FLAGS, f"--user-data-dir={tmp_path}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    arguments = [browser, *flags, "--dump-dom", (injection_study.folder / "report.html").as_uri()]
    document = subprocess.run(arguments, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>Next gap: a tinymesh study</title>" in document
    assert document.count("<svg") == 5
    assert sorted(HEADINGS, key=document.index) == HEADINGS


def test_report_of_simulated_data_starts_with_notice(subway):
    report = tinymesh.study(tinymesh.mbta(subway), arms="anchor").report()
    assert report.split("<body>")[1].strip().startswith('<p class="simulated">SIMULATED DATA')
