"""Forecasts from timestamped events on a sparse graph, without ever seeing the future.

Each name is imported on first use, so importing the package loads neither NumPy, tinygrad nor DuckDB.
"""

from tinymesh.shell.runtime import toolchain
lazy from tinymesh.api.backtests import Backtest, backtest
lazy from tinymesh.api.models import Forecaster, fit, load
lazy from tinymesh.api.series_streams import SeriesStream
lazy from tinymesh.api.streams import Stream, resume
lazy from tinymesh.api.studies import Study, study
lazy from tinymesh.fold import Arm, Cell, Event, Fold, InputError, Query, Relation, Task, TinymeshError, audit
lazy from tinymesh.fold.common.errors import TinymeshWarning
lazy from tinymesh.shell.layers.gru_memory import GruMemory
lazy from tinymesh.shell.layers.memory_layer import MemoryLayer
lazy from tinymesh.tasks.events import from_queries, next_arrival, next_gap, next_node, next_value, next_wait
lazy from tinymesh.tasks.gtfs.countdown import countdown_queries, countdown_scores
lazy from tinymesh.tasks.gtfs.positions import read_positions
lazy from tinymesh.tasks.gtfs.simulated import simulate_feed
lazy from tinymesh.tasks.gtfs.timetable import read_gtfs
lazy from tinymesh.tasks.io.readers import read_edges, read_events
lazy from tinymesh.tasks.mbta.simulator import simulate
lazy from tinymesh.tasks.mbta.task import mbta
lazy from tinymesh.tasks.series.montevideo import montevideo
lazy from tinymesh.tasks.series.task import from_series

lazy from . import nn

__version__ = "0.3.0"
__all__ = [
    "Arm", "Backtest", "Cell", "Event", "Fold", "Forecaster", "GruMemory", "InputError", "MemoryLayer", "Query",
    "Relation", "SeriesStream", "Stream", "Study", "Task", "TinymeshError", "TinymeshWarning", "audit", "backtest",
    "countdown_queries", "countdown_scores", "fit", "from_queries", "from_series", "load", "mbta", "montevideo",
    "next_arrival", "next_gap", "next_node", "next_value", "next_wait", "nn", "read_edges", "read_events",
    "read_gtfs", "read_positions", "resume", "simulate", "simulate_feed", "study",
]  # fmt: skip

toolchain.install_compiler_hooks()
