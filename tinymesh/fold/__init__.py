"""The pure core, which uses no I/O, clock or device, and imports neither tinygrad nor DuckDB."""

from tinymesh.fold.baselines.seasonal import PhaseTable, lagged, seasonal_controls
from tinymesh.fold.cells import last_value, moving_average, ring_buffer
from tinymesh.fold.common.errors import (
    DeviceError,
    DownloadError,
    FolderError,
    InputError,
    OrderError,
    TinymeshError,
    WriteError,
)
from tinymesh.fold.config.arms import Arm
from tinymesh.fold.config.settings import Settings, Training
from tinymesh.fold.evaluation.leakage_audit import Audit, Leak, audit
from tinymesh.fold.grouping import groups, hold_back, in_order
from tinymesh.fold.index.columns import Events, Names, Queries
from tinymesh.fold.index.reachability import Reach
from tinymesh.fold.memory import Memory, Snapshot
from tinymesh.fold.records import Arrival, Candidate, Cell, Event, Group, Message, Query, Read
from tinymesh.fold.relations import Relation
from tinymesh.fold.step import Fold
from tinymesh.fold.task import Task

__all__ = [
    "Arm", "Arrival", "Audit", "Candidate", "Cell", "DeviceError", "DownloadError", "Event", "Events", "Fold",
    "FolderError", "Group", "InputError", "Leak", "Memory", "Message", "Names", "OrderError", "PhaseTable",
    "Queries", "Query", "Reach", "Read", "Relation", "Settings", "Snapshot", "Task", "TinymeshError", "Training",
    "WriteError",
    "audit", "groups", "hold_back", "in_order", "lagged", "last_value", "moving_average", "ring_buffer",
    "seasonal_controls",
]  # fmt: skip
