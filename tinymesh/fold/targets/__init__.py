"""What can be forecast: one `LabelDefinition` for each target."""

from tinymesh.fold.targets.arrivals import ArrivalTime
from tinymesh.fold.targets.label_definition import LabelDefinition
from tinymesh.fold.targets.next_steps import ActorGap, NextNode
from tinymesh.fold.targets.node_targets import Class, Count, Duration, Gap, Mean, Value
from tinymesh.fold.targets.waits import Wait

__all__ = [
    "LABEL_DEFINITIONS",
    "ActorGap",
    "ArrivalTime",
    "Class",
    "Count",
    "Duration",
    "Gap",
    "LabelDefinition",
    "Mean",
    "NextNode",
    "Value",
    "Wait",
]

LABEL_DEFINITIONS: frozendict[str, type[LabelDefinition]] = frozendict(
    (definition.name, definition)
    for definition in (Gap, Value, Mean, Duration, Count, Class, Wait, ArrivalTime, NextNode, ActorGap)
)
"""Each definition by the name under which models store it."""
