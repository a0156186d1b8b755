"""The source of models that were fitted on GTFS-Realtime vehicle positions."""

from collections.abc import Mapping
from typing import override

from attrs import evolve

from tinymesh.fold.records import Id
from tinymesh.tasks.gtfs.positions import extract_new_events, read_positions
from tinymesh.tasks.gtfs.run_lookup import map_trips_to_runs, resolve_query_actors
from tinymesh.tasks.inference_inputs import InferenceInputs
from tinymesh.tasks.io.log import Log
from tinymesh.tasks.sources.protocol import EventBatch
from tinymesh.tasks.sources.table import TableSource


class PositionsSource(TableSource):
    """Reads feed snapshots or a flat table of them."""

    _cached_runs: tuple[Mapping[str, int] | None, Mapping[str, str]] = None, frozendict()
    """The last `poll_times` that `resolve_actors` received, and the run of each trip id in them."""

    @override
    def read_with_queries(self, data: object, queries: object) -> InferenceInputs:
        inputs = super().read_with_queries(data, queries)
        actors = resolve_query_actors(inputs.events, inputs.queries, inputs.ticks_per_second)
        return evolve(inputs, queries=evolve(inputs.queries, actor=actors))

    @override
    def resolve_actors(self, actors: list[Id | None], poll_times: Mapping[str, int]) -> list[Id | None]:
        if self._cached_runs[0] is not poll_times:
            self._cached_runs = poll_times, map_trips_to_runs(poll_times)
        return [self._cached_runs[1].get(actor, actor) if isinstance(actor, str) else actor for actor in actors]

    @override
    def parse_log(self, data: object) -> Log:
        options = self.schema.parse_options
        return read_positions(data, timezone=options.timezone, encoding=options.encoding)

    @override
    def read_batch(self, data: object, poll_times: Mapping[str, int]) -> EventBatch:
        """Return the trip states in the snapshots `data` that `poll_times` does not contain."""
        if isinstance(data, Log):
            return super().read_batch(data, poll_times)
        options = self.schema.parse_options
        events, poll_times = extract_new_events(data, poll_times, timezone=options.timezone, encoding=options.encoding)
        ticks_per_second = self.schema.ticks_per_second
        rescaled_events = [
            evolve(event, time=event.time * ticks_per_second, known_at=event.ingestion_time * ticks_per_second)
            for event in events
        ]
        return EventBatch(rescaled_events, poll_times, is_ordered=True)
