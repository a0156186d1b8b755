"""The source of models that were fitted on the MBTA's daily files."""

from pathlib import Path
from typing import override

import numpy as np

from tinymesh.fold.common.array_ops import mark_run_starts
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.index.columns import Queries
from tinymesh.tasks.inference_inputs import InferenceInputs
from tinymesh.tasks.io.ticks import create_local_clock
from tinymesh.tasks.mbta.files import list_service_dates
from tinymesh.tasks.mbta.headways import read_subway
from tinymesh.tasks.sources.protocol import Source


class MbtaSource(Source):
    """Reads a data directory of daily files, with any Schedule."""

    @override
    def read_data(self, data: object) -> InferenceInputs:
        """Return the departures in the directory `data`, with one query per distinct lane and time."""
        directory = Path(str(data))
        subway = read_subway(directory, list_service_dates(directory))
        if self.feature_spec.needs_plan and not len(subway.scheduled_events):
            raise InputError(f"the model was fitted with a Schedule, but {data} has no Schedule for its dates")
        events = subway.events
        rows = np.flatnonzero(mark_run_starts(events.episode, events.time, events.node))
        queries = Queries.from_events(events, rows, create_local_clock(self.schema))
        return InferenceInputs(events, subway.add_plan_inputs(queries), self.schema.ticks_per_second)
