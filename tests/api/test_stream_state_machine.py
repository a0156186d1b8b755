"""A model check of streams: any interleaving of feed faults must equal the batch path on the valid events."""

import pickle
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.api.stream_helpers import STOPS, create_sorted_table
from tinymesh.fold import OrderError

pytestmark = pytest.mark.filterwarnings("ignore::tinymesh.TinymeshWarning")

HOUR = 3600
YEAR = 365 * 24 * HOUR
LATENESS = 100
HISTORY = create_sorted_table()[-60:].assign(known_at=lambda frame: frame.time, episode=0)
TRIPS = ["t149", "a", "b", "c"]
STREAM_DIRECTORIES = tuple(str(Path(tinymesh.__file__).parent / name) for name in ("api", "shell/streaming"))

# Few distinct ids make collisions at one node or actor likely.
subjects = st.tuples(st.sampled_from(STOPS[:3]), st.sampled_from(TRIPS), st.sampled_from(["red", "blue"]))
optional_call_counts = st.none() | st.integers(0, 60)


@contextmanager
def interrupt_after(call_count):
    """Raise `KeyboardInterrupt` after `call_count` calls or returns in the stream's modules, unless it is None."""
    remaining_count = call_count

    def count_call(frame, event, _argument):
        nonlocal remaining_count
        if event in ("call", "return") and frame.f_code.co_filename.startswith(STREAM_DIRECTORIES):
            remaining_count -= 1
            if remaining_count == -1:
                raise KeyboardInterrupt

    previous_profiler = sys.getprofile()
    if call_count is not None:
        sys.setprofile(count_call)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(previous_profiler)


class StreamMachine(RuleBasedStateMachine):
    """Feeds a stream of `model`, and records the valid events as `rows` for the batch path."""

    def __init__(self, model, path):
        super().__init__()
        self.model = model
        self.path = path
        self.rows = HISTORY.to_dict("records")
        self.time = int(HISTORY.time.max())
        self.forecasts = []
        self.stream = None

    @initialize()
    def create_stream(self):
        self.stream = self.model.stream(HISTORY, lateness=LATENESS)

    def send_row(self, row):
        self.stream.observe(row["time"], row["stop"], actor=row["trip"], category=row["line"])

    def send_valid_event(self, time, subject, call_count):
        """Send an event. If that is interrupted, send it again, which must neither duplicate nor lose it."""
        row = {"time": time, **dict(zip(("stop", "trip", "line"), subject, strict=True))}
        self.time = max(self.time, time)
        if not any(row.items() <= other.items() for other in self.rows):
            self.rows.append(row | {"known_at": self.time})
        with interrupt_after(call_count):
            self.send_row(row)
        if call_count is not None:
            self.send_row(row)

    @rule(step=st.sampled_from([1, 40, 300]), subject=subjects, call_count=optional_call_counts)
    def send_next_event(self, step, subject, call_count):
        self.send_valid_event(self.time + step, subject, call_count)

    @rule(subject=subjects)
    def send_event_after_a_pause(self, subject):
        self.send_valid_event(self.time + 1500, subject, None)

    @rule(tied_subjects=st.lists(subjects, min_size=1, max_size=5), call_count=optional_call_counts)
    def send_tied_events(self, tied_subjects, call_count):
        for subject in tied_subjects:
            self.send_valid_event(self.time, subject, call_count)
            self.record_forecast(1, call_count)

    @rule(delay=st.integers(1, LATENESS), subject=subjects, call_count=optional_call_counts)
    def send_late_event(self, delay, subject, call_count):
        self.send_valid_event(self.time - delay, subject, call_count)

    @rule(age=st.integers(1, 3))
    def repeat_event(self, age):
        if self.rows[-age]["known_at"] >= self.time - HOUR:
            self.send_row(self.rows[-age])

    @rule(offsets=st.lists(st.sampled_from([YEAR, 2 * YEAR, 30 * HOUR]), min_size=1, max_size=3), subject=subjects)
    def send_stray_events(self, offsets, subject):
        stop, trip, line = subject
        for offset in offsets:
            # A stray may be rejected as late relative to another stray.
            with suppress(OrderError):
                self.stream.observe(self.time + offset, stop, actor=trip, category=line)

    @rule()
    def send_event_with_a_past_year(self):
        with pytest.raises(OrderError):
            self.stream.observe(self.time - YEAR, "s0", actor="a", category="red")

    @rule(lead=st.sampled_from([0, 1, 50]), call_count=optional_call_counts)
    def record_forecast(self, lead, call_count):
        cutoff = self.time + lead
        if call_count is not None:
            with interrupt_after(call_count):
                self.stream.predict("s2", cutoff, actor=self.query_actor)
        predictions = self.stream.predict(STOPS[:4], cutoff, actor=self.query_actor)
        self.forecasts.append((len(self.rows), predictions))

    @property
    def query_actor(self):
        return TRIPS if "actor" in self.model.model.feature_spec.subject.key_columns else None

    @precondition(lambda self: self.forecasts)
    @rule(use_pickle=st.booleans())
    def save_and_resume(self, use_pickle):
        if use_pickle:
            self.stream = pickle.loads(pickle.dumps(self.stream))
        else:
            self.stream.save(self.path)
            self.stream = tinymesh.resume(self.path)

    def teardown(self):
        """Compare every forecast with the batch path, in one call with one episode for each forecast."""
        if self.stream is None:
            return
        self.record_forecast(1, None)
        events = [
            row | {"episode": index} for index, (count, _) in enumerate(self.forecasts) for row in self.rows[:count]
        ]
        queries = pd.concat(
            pd.DataFrame(predictions.table()).assign(episode=index)
            for index, (_, predictions) in enumerate(self.forecasts)
        ).rename(columns={"node": "stop", "actor": "trip"})
        batch = self.model.predict(pd.DataFrame(events), queries)
        assert queries.status.tolist() == batch.status.tolist()
        np.testing.assert_allclose(queries.filter(regex=r"^q\d"), batch.quantiles, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("build_task", "arm"),
    [(tinymesh.next_gap, "memory/true"), (tinymesh.next_gap, "actor/true"), (tinymesh.next_arrival, "actor/true")],
    ids=["neighbor_messages", "candidate_actors", "named_actor"],
)
def test_stream_equals_batch_on_the_valid_events(build_task, arm, tmp_path):
    table = create_sorted_table().assign(known_at=lambda frame: frame.time, episode=0)
    task = build_task(tinymesh.read_events(table, **COLUMNS, known_at="known_at", episode="episode"))
    model = tinymesh.fit(task, arm, quantiles=(0.1, 0.5, 0.9), **FAST_TRAINING)
    assert model.best_step > 0, "the forecasts must depend on the cells' states"
    run_state_machine_as_test(
        lambda: StreamMachine(model, tmp_path / "stream"), settings=settings(max_examples=10, stateful_step_count=25)
    )
