"""The manual's code blocks and the examples run, and the manual's links resolve."""

import functools
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import tinymesh
from tests.bus_data import simulate_bus_graph, write_bus_graph

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [heading.lower().replace(" ", "-") for heading in headings]


def run_example(name, monkeypatch, capsys, *arguments):
    """Return the output of an example whose study has one seed, since further seeds run the same code."""
    monkeypatch.setattr(tinymesh, "study", functools.partial(tinymesh.study, seeds=[0]))
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(f"examples/{name}.py")
    return capsys.readouterr().out


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", list(filter(extract_python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, capsys):
    blocks = extract_python_blocks(page)
    exec(compile("\n".join(blocks), page.name, "exec"), {})
    if page.name == "README.md":
        assert len(blocks[0].splitlines()) <= 10
        assert "actor/true is promoted" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8"))
    assert [path for path, _ in links if not (page.parent / path).exists()] == []
    assert [anchor for path, anchor in links if anchor and anchor not in list_anchors(page.parent / path)] == []


def test_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in tinymesh.__all__ if f"`{name}" not in text] == []


def test_mbta_example_promotes_actor_memory(subway, monkeypatch, capsys):
    stdout = run_example("mbta_memory", monkeypatch, capsys, subway)
    assert stdout.splitlines()[-1].startswith("Decision: On simulated data, actor/true is promoted")


def test_montevideo_example_prints_a_decision(tmp_path, monkeypatch, capsys):
    data_directory = write_bus_graph(tmp_path, simulate_bus_graph())
    assert "Decision: " in run_example("montevideo_seasonal", monkeypatch, capsys, data_directory)


def test_flights_example_promotes_actor_memory(monkeypatch, capsys):
    assert "actor/true is promoted" in run_example("flight_delays", monkeypatch, capsys)
