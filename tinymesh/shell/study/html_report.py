"""The results of a study or a backtest as one self-contained HTML page."""

import math
from collections.abc import Iterator, Mapping
from html import escape

import jinja2

from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.arms import MEMORYLESS, parse_arm_label
from tinymesh.shell.study import text_report
from tinymesh.shell.study.horizon_calibration import calibrate_by_horizon, create_horizon_table
from tinymesh.shell.study.protocol import StudyProtocol
from tinymesh.shell.study.results import BacktestResult, StudyResult
from tinymesh.shell.study.tables import METRIC_NAMES, create_arm_table, create_backtest_tables, create_slice_table
lazy from tinymesh.shell.study.charts import render_charts, select_compared_arms
lazy from tinymesh.shell.study.forecast_charts import create_forecast_section

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tinymesh.shell.study"), autoescape=True, undefined=jinja2.StrictUndefined
)
TEMPLATES.globals.update(text_report=text_report, create_arm_table=create_arm_table, METRIC_NAMES=METRIC_NAMES)
FAMILY_DESCRIPTIONS = frozendict(
    topology="reads each neighbour's latest measurement",
    memory="keeps a learned state for each node",
    actor="follows the actors that may come next",
    delayed="adds the neighbours' earlier errors to the best baseline",
)
NON_PROVENANCE_KEYS = "format_version", "title", "masks", "sources", "settings", "schema", "rules", "arms"


def render_study_report(result: StudyResult) -> str:
    """Return the HTML report of a study."""
    task = result.task
    compared_arms = list(select_compared_arms(result))
    labels = map(parse_arm_label, result.validation.entries)
    family_names = {label.name for label in labels if label.role != "baseline"}
    slice_tables = {
        split.name: [
            create_slice_table(split, slicing, compared_arms, task.selection_criteria.default_metric, result.unit)
            for slicing in (*task.slicings, "hour")
        ]
        for split in result.scored_splits
    }
    return TEMPLATES.get_template("report.html").render(
        result=result,
        task=task,
        charts=render_charts(result),
        horizon_table=create_horizon_table(calibrate_by_horizon(result, result.validation), result.unit),
        forecast_section=create_forecast_section(result),
        families={name: text for name, text in FAMILY_DESCRIPTIONS.items() if name in family_names},
        has_memoryless_control=MEMORYLESS in task.controls,
        slice_tables=slice_tables,
        masks=list(flatten_document(result.protocol.get("masks"))),
        sources=list(flatten_document(result.protocol.get("sources"), word_separator="_")),
        provenance=list_provenance(result.protocol),
        settings=list(flatten_document(result.protocol["settings"])),
    )


def render_backtest_report(result: BacktestResult) -> str:
    """Return the HTML report of a backtest."""
    return TEMPLATES.get_template("backtest.html").render(
        task=result.outcomes[0].task,
        tables=create_backtest_tables(result),
        warnings=text_report.list_backtest_warnings(result),
        provenance=list_provenance(result.protocol),
    )


def embed_page(page: str) -> str:
    """Return a sandboxed iframe that shows the HTML `page` in a notebook."""
    return f'<iframe sandbox style="width:100%;height:800px;border:0" srcdoc="{escape(page)}"></iframe>'


def list_provenance(protocol: StudyProtocol) -> list[tuple[str, str]]:
    """Return the entries of `protocol` that have no section of their own."""
    return list(flatten_document({key: value for key, value in protocol.items() if key not in NON_PROVENANCE_KEYS}))


def flatten_document(document: Json, path: str = "", *, word_separator: str = " ") -> Iterator[tuple[str, str]]:
    """Yield the path and text of each nonempty leaf of `document`. `word_separator` replaces underscores in keys."""
    if isinstance(document, Mapping):
        for key, value in document.items():
            name = key.replace("_", word_separator)
            yield from flatten_document(value, f"{path}: {name}" if path else name, word_separator=word_separator)
    elif isinstance(document, list | tuple):
        if document:
            yield path, ", ".join(map(str, document))
    elif isinstance(document, bool):
        yield path, "yes" if document else "no"
    elif document not in (None, math.inf):
        yield path, f"{document:,}" if isinstance(document, int | float) else str(document)
