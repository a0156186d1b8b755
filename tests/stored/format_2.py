"""The models, streams and studies that release 0.2.0 stored in `format-2/`, all from simulated data.

`python -m tests.stored.format_2 DIRECTORY` writes such files with the current code. Never regenerate the committed
files: they record what 0.2.0 wrote.
"""

import json
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from attrs import field, frozen
from tinygrad import Tensor, nn

import tinymesh

DIRECTORY = Path(__file__).with_name("format-2")
COLUMNS = {"time": "time", "node": "stop", "actor": "trip", "category": "line"}
START_TIME = 1_700_000_000
TRIP_COUNT = 48
STOP_COUNT = 4
LAST_TRIP = f"t{TRIP_COUNT - 1}"
SMALL_MODEL = {"steps": 30, "checkpoints": 2, "batch": 32, "learning_rate": 0.02}
SMALL_ACTOR = {"hidden": 2, "embedding": 2, "widths": 4}


@cache
def create_events():
    """Return four days of trips. The last trip is under way, and every ninth event is reported 40 s late."""
    rng = np.random.default_rng(0)
    departures = START_TIME + np.cumsum(rng.integers(120, 600, TRIP_COUNT)) + np.arange(TRIP_COUNT) // 12 * 82_000
    times = (departures[:, None] + np.cumsum(rng.integers(280, 320, (TRIP_COUNT, STOP_COUNT)), 1)).ravel()
    trips, stops = np.divmod(np.arange(len(times)), STOP_COUNT)
    events = pd.DataFrame(
        {
            "time": times,
            "stop": [f"s{stop}" for stop in stops],
            "trip": [f"t{trip}" for trip in trips],
            "line": np.where(trips % 2, "blue", "red"),
            "load": np.round(rng.normal(0, 8, TRIP_COUNT)[trips] + 30 * (trips % 2) + rng.normal(0, 1, len(times)), 2),
            "known": times + 40 * (np.arange(len(times)) % 9 == 0),
        }
    )
    return events[events.time < events.time.iloc[-2]]


def create_queries():
    """Return one query 100 s before each event, with a label column of each kind."""
    events = create_events()
    bonus = np.arange(len(events)) % 5 * 10.0
    return events.assign(
        cutoff=events.time - 100,
        bonus=bonus,
        value=events.load + bonus,
        duration=events.load.abs() + bonus,
        count=(events.load.abs() + bonus) // 10,
        **{"class": np.where(events.load + bonus > 35, "full", "free")},
    )


@cache
def create_positions():
    """Return a simulated vehicle feed without its last snapshot, and that snapshot."""
    feed = pd.DataFrame(tinymesh.simulate_feed(minutes=20))
    is_last = feed.feed_time == feed.feed_time.max()
    return feed[~is_last], feed[is_last]


def create_counts():
    """Return `[120, 2]` Poisson counts with a season of 6 steps and a trend."""
    rates = np.outer(1 + np.arange(120) % 6, [1, 3]) * np.linspace(1, 2, 120)[:, None]
    return np.random.default_rng(0).poisson(rates)


@cache
def read_log(**options):
    return tinymesh.read_events(create_events(), **COLUMNS, **options)


def read_timetable():
    events = create_events()
    return tinymesh.read_events(events.assign(time=events.time // 60 * 60), time="time", node="stop", actor="trip")


def create_gap_task():
    return tinymesh.next_gap(read_log(), max_gap=3000)


def create_query_task(kind):
    columns = {"cutoff": "cutoff", "node": "stop", "label_time": "time", "known": "bonus", "actor": "trip"}
    return tinymesh.from_queries(read_log(value="load"), create_queries(), label=kind, kind=kind, **columns)


def create_series_task():
    return tinymesh.from_series(create_counts(), horizon=2, day=6, period=42, nodes=["a", "b"], edges=[("a", "b")])


class CustomCell:
    def __init__(self, input_size, hidden_size):
        self.update = nn.Linear(input_size, hidden_size)
        self.rate = Tensor.uniform(hidden_size, low=-2, high=2)

    def __call__(self, inputs, state):
        return state.lerp(self.update(inputs).tanh(), self.rate.sigmoid())


class CustomHead:
    def __init__(self, input_size, output_size):
        self.first = nn.Linear(input_size, 3)
        self.second = nn.Linear(3, output_size)

    def __call__(self, inputs):
        return self.second(self.first(inputs).tanh())


def to_record(predictions, stride=1):
    """Return every `stride`-th row of `predictions` as JSON: a matrix of its numbers, and its text columns."""
    table = pd.DataFrame(predictions.table())[::stride]
    numbers = table.select_dtypes("floating")
    return {
        "columns": list(table),
        "numbers": numbers.to_numpy(float).round(5).tolist(),
        "text": {name: list(map(str, table[name])) for name in table if name not in numbers},
    }


@frozen
class EventCase:
    """A model of an event log, with the arguments to fit it and to query its stream."""

    create_task: Callable
    arm: str = "actor/true"
    settings: dict = field(factory=SMALL_ACTOR.copy)
    query: dict = field(factory=lambda: {"nodes": ["s2", "s3"]})
    value: object = ()

    def fit_model(self):
        return tinymesh.fit(self.create_task(), self.arm, **SMALL_MODEL, **self.settings)

    def predict_batch(self, model):
        queries = create_queries() if "known" in self.query else None
        return to_record(model.predict(create_events(), queries), stride=23)

    def start_stream(self, model):
        return model.stream(create_events(), lateness=30)

    def continue_stream(self, stream):
        stream.observe(stream.latest.ingestion_time + 300, "s2", actor=LAST_TRIP, category="blue", value=self.value)
        return [to_record(stream.predict(**self.query))]


@frozen
class TimestampJumpCase(EventCase):
    """A stream that holds a parked event and an unconfirmed timestamp jump."""

    def start_stream(self, model):
        stream = model.stream(create_events(), lateness=30)
        now = stream.latest.ingestion_time
        stream.observe(now + 2 * 10**7, "s0", actor="parked", category="red")
        stream.observe(now + 10, "s0", actor="on time", category="red")
        stream.observe(now + 10**7, "s1", actor="pending", category="red")
        return stream

    def continue_stream(self, stream):
        records = [to_record(stream.predict(**self.query))]
        stream.observe(stream.latest.ingestion_time - 10**7 + 300, "s2", actor=LAST_TRIP, category="blue")
        assert [event.actor for event in stream.parked] == ["pending", "parked"]
        return [*records, to_record(stream.predict(**self.query))]


@frozen
class PositionsCase(EventCase):
    """A model of arrivals in a vehicle feed."""

    def predict_batch(self, model):
        return to_record(model.predict(create_positions()[0]), stride=47)

    def start_stream(self, model):
        return model.stream(create_positions()[0])

    def continue_stream(self, stream):
        stream.advance(create_positions()[1])
        return [to_record(stream.board(["A05", "T08"], count=2))]


@frozen
class SeriesCase(EventCase):
    """A model of a regular series of counts."""

    def predict_batch(self, model):
        return to_record(model.predict(create_counts()), stride=37)

    def start_stream(self, model):
        return model.stream(create_counts())

    def continue_stream(self, stream):
        stream.observe([2, 7])
        return [to_record(stream.predict())]


ACTOR_QUERY = {"actor": LAST_TRIP}
LABEL_QUERY = {"nodes": "s3", "known": [20.0], "actor": LAST_TRIP}
CASES = {
    "gap-topology": EventCase(create_gap_task, "topology/true", {"widths": 4}),
    "gap-memory": EventCase(create_gap_task, "memory/true", {"widths": 4, "hidden": 2}),
    "gap-actor": EventCase(create_gap_task),
    "value": EventCase(
        lambda: tinymesh.next_value(read_log(value="load", known_at="known", timezone="Asia/Tokyo")), value=2.5
    ),
    "wait-timetable": EventCase(lambda: tinymesh.next_wait(read_log(), 400, max_gap=3000, timetable=read_timetable())),
    "arrival-timetable": EventCase(
        lambda: tinymesh.next_arrival(read_log(), ahead=(1, 2), timetable=read_timetable()),
        query={"nodes": ["s0", "s3"], **ACTOR_QUERY},
    ),
    "next-node": EventCase(lambda: tinymesh.next_node(read_log()), query=ACTOR_QUERY),
    "actor-gap": EventCase(lambda: tinymesh.next_gap(read_log(), of="actor"), query=ACTOR_QUERY),
    **{
        f"queries-{kind}": EventCase(lambda kind=kind: create_query_task(kind), query=LABEL_QUERY, value=2.5)
        for kind in ("value", "duration", "count", "class")
    },
    "custom-parts": EventCase(
        create_gap_task, settings={"hidden": 2, "embedding": 2, "cell": CustomCell, "head": CustomHead}
    ),
    "timestamp-jump": TimestampJumpCase(create_gap_task),
    "positions": PositionsCase(lambda: tinymesh.next_arrival(tinymesh.read_positions(create_positions()[0]))),
    "series": SeriesCase(create_series_task, "memory/true", {"widths": 4, "hidden": 2}),
}


def run_sealed_study(**options):
    """Run a study of a custom arm, its controls and its rivals."""
    arm = tinymesh.Arm("leaky", like="memory", cell=CustomCell, settings={"hidden": 2})
    return tinymesh.study(create_gap_task(), arms=[arm], seeds=[0], widths=4, **SMALL_MODEL, **options)


def run_tested_study(**options):
    """Run a study of class baselines that scores the test split."""
    return tinymesh.study(create_query_task("class"), arms=["frequency", "by_node"], test=True, **options)


def run_backtest(**options):
    task = tinymesh.next_gap(read_log(), validation_from=START_TIME + 170_000, test_from=START_TIME + 261_500)
    return tinymesh.backtest(task, 2, arms=["persistence", "temporal"], **options)


STUDIES = {"sealed": run_sealed_study, "tested": run_tested_study, "backtest": run_backtest}


def write_case(name, directory):
    """Store a case's stream, which includes its model, and return the forecasts of both."""
    case = CASES[name]
    model = case.fit_model()
    path = directory / f"{name}.safetensors"
    case.start_stream(model).save(path)
    return {
        "weights": list(model.weights),
        "batch": case.predict_batch(tinymesh.load(path)),
        "stream": case.continue_stream(tinymesh.resume(path)),
    }


def write_files(directory):
    """Store every case and study in `directory`."""
    warnings.simplefilter("ignore", tinymesh.TinymeshWarning)
    for name, run_study in STUDIES.items():
        output_directory = run_study(under=directory / name).folder
        for unused_name in ".lock", "report.html":
            (output_directory / unused_name).unlink()
    lines = [f"{json.dumps(name)}: {json.dumps(write_case(name, directory))}" for name in CASES]
    (directory / "forecasts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
