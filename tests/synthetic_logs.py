"""Small synthetic event logs."""

import numpy as np

from tinymesh.fold import Events, Names, Queries, Reach, Relation
from tinymesh.fold.common.array_ops import NULL_INDEX

START_TIME = 1_700_000_000


def create_random_log(seed, event_count=120, node_count=6, actor_count=5, duration=60, episode_count=2, width=1):
    """Return events, queries and a relation with many ties, one dominant node, and codes that are not in name order."""
    rng = np.random.default_rng(seed)
    names = Names(
        tuple(f"n{index}" for index in rng.permutation(node_count)),
        tuple(f"a{index}" for index in rng.permutation(actor_count)),
        (("y",), ("x",)),
        tuple(f"e{index}" for index in range(episode_count)),
    )
    events = Events.from_columns(
        names,
        rng.integers(duration, size=event_count),
        rng.integers(node_count, size=event_count) * (rng.random(event_count) < 0.6),
        values=rng.integers(-3, 4, size=(event_count, width)) / 2,
        actor=rng.integers(NULL_INDEX, actor_count, size=event_count),
        category=(rng.random(event_count) < 0.2).astype(np.int64),
        episode=rng.integers(episode_count, size=event_count),
        delay=rng.integers(3, size=event_count) * (rng.random(event_count) < 0.2),
        masked=rng.random(event_count) < 0.1,
    )
    query_count = event_count // 2
    query_actors = np.where(rng.random(query_count) < 0.2, rng.integers(actor_count, size=query_count), NULL_INDEX)
    queries = Queries.from_columns(
        rng.integers(-1, duration + 5, size=query_count),
        rng.integers(node_count, size=query_count),
        episode=rng.integers(episode_count, size=query_count),
        actor=query_actors,
    )
    edge_count = 2 * node_count
    sources, destinations = rng.integers(node_count, size=(2, edge_count))
    relation = Relation.from_codes(names.nodes, sources, destinations, rng.integers(1, 5, size=edge_count) * 1.0)
    return events, queries, relation


def fit_reach(events):
    """Return a reach relation whose limits suit `create_random_log`."""
    return Reach.learn(events, events.names, candidates=3, max_age=9)


def simulate_shuttles(trips=150, stops=6, seed=0):
    """Simulate `trips` along a line of `stops` at random headways, which only upstream events predict."""
    rng = np.random.default_rng(seed)
    start_times = START_TIME + np.cumsum(rng.integers(120, 600, trips))
    times = start_times[:, None] + np.cumsum(rng.integers(280, 320, (trips, stops)), 1)
    trip_index, stop_index = np.divmod(np.arange(trips * stops), stops)
    return {
        "time": times.ravel(),
        "stop": np.array([f"s{index}" for index in stop_index], object),
        "trip": np.array([f"t{index}" for index in trip_index], object),
        "line": np.array(["red", "blue"], object)[trip_index % 2],
        "load": np.round(rng.normal(0, 8, trips)[trip_index] + rng.normal(0, 1, len(trip_index)), 2),
    }


def simulate_cases(case_count=500, seed=0):
    """Simulate process cases of 8 steps, in which step 3 determines the name and the duration of step 7."""
    rng = np.random.default_rng(seed)
    step_codes = rng.integers(3, size=(case_count, 8))
    step_names = np.array(["a", "b", "c"], object)[step_codes]
    step_names[:, 6] = "check"
    step_names[:, 7] = "end " + step_names[:, 3]
    durations = rng.integers(30, 90, (case_count, 8))
    durations[:, 7] += 3000 * step_codes[:, 3]
    times = START_TIME + 700 * np.arange(case_count)[:, None] + np.cumsum(durations, 1)
    case_ids = np.repeat([f"c{index}" for index in range(case_count)], 8)
    return {"time": times.ravel(), "stop": step_names.ravel(), "trip": case_ids}


def format_csv(table, separator=",", ending="\n"):
    """Return the dict of columns `table` as delimited text with a header and the line terminator `ending`."""
    rows = [list(table), *zip(*table.values(), strict=True)]
    return "".join(separator.join(map(str, row)) + ending for row in rows)
