"""Streams of vehicle positions and their arrival boards. All data is simulated."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tinymesh import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*never beat step 0")


@pytest.fixture(scope="module")
def polls():
    return pd.DataFrame(tinymesh.simulate_feed())


@pytest.fixture(scope="module")
def start_time(polls):
    """The feed time at which training ends and streaming starts."""
    return int(polls.feed_time.min()) + 5400


@pytest.fixture(scope="module")
def history(polls, start_time):
    return polls[polls.feed_time < start_time]


@pytest.fixture(scope="module")
def arrival_model(history):
    task = tinymesh.next_arrival(tinymesh.read_positions(history))
    return tinymesh.fit(task, all_data=True, quantiles=(0.1, 0.2, 0.3, 0.4, 0.5, 0.9))


def test_boards_after_each_snapshot_match_batch(arrival_model, polls, history, start_time, tmp_path):
    stream = arrival_model.stream(tinymesh.read_positions(history))
    snapshots = polls[polls.feed_time.between(start_time, start_time + 600)].groupby("feed_time")
    boards = []
    for index, (feed_time, snapshot) in enumerate(snapshots):
        stream.advance(snapshot)
        if index % 10 == 0:
            boards.append(pd.DataFrame(stream.board(cutoff=feed_time + 1, count=2).table()))
            stream.save(tmp_path / "stream")
            stream = tinymesh.resume(tmp_path / "stream")
    rows = pd.concat(boards, ignore_index=True)
    arrivals = rows[rows.status != "none_coming"]
    batch = arrival_model.predict(polls, arrivals.rename(columns={"node": "stop", "actor": "trip"}))
    np.testing.assert_allclose(arrivals.filter(regex="^q"), batch.quantiles, rtol=1e-4, atol=1e-3)
    waits_by_stop = arrivals.groupby(["cutoff", "node"]).prediction
    assert waits_by_stop.size().max() == 2
    assert waits_by_stop.is_monotonic_increasing.all()
    assert len(arrivals) > 100
    assert set(rows.node) == set(polls.stop)
    assert np.nanmean(np.abs(batch.happened() - batch.prediction)) < 60


def test_board_has_a_placeholder_row_for_a_node_with_no_arrival(arrival_model, history, start_time):
    stream = arrival_model.stream(history)
    board = stream.board(["A05", "nowhere"], start_time + 3000)
    assert board.status.tolist() == ["none_coming", "unknown_node"]
    assert board.node.tolist() == ["A05", "nowhere"]
    assert board.actor.tolist() == [None, None]
    assert np.isnan(board.prediction).all()
    assert stream.board("A09").status[0] == "ok"


def test_board_requires_an_arrival_model(model):
    with pytest.raises(InputError, match="next_arrival"):
        model.stream().board()


def test_late_event_does_not_move_its_actor_backward(arrival_model, start_time):
    times = start_time + np.array([0, 9, -100])
    table = pd.DataFrame({"time": times, "stop": ["A03", "A07", "A02"], "trip": ["x", "y", "x"], "route": "Amber"})
    stream = arrival_model.stream(lateness=600)
    for row in table.itertuples():
        stream.observe(row.time, row.stop, actor=row.trip, category=row.route)
    predictions = stream.predict(["A03", "A05"], actor="x")

    columns = {"time": "time", "node": "stop", "actor": "trip", "category": "route", "known_at": "known_at"}
    log = tinymesh.read_events(table.assign(known_at=table.time.cummax()), **columns)
    queries = {"cutoff": predictions.cutoff, "stop": predictions.node, "trip": predictions.actor}
    batch = arrival_model.predict(log, queries)
    assert predictions.status.tolist() == batch.status.tolist() == ["passed", "ok"]
    np.testing.assert_allclose(predictions.quantiles, batch.quantiles, rtol=1e-4)


def test_next_node_on_positions_uses_only_arrivals(polls):
    task = tinymesh.next_node(tinymesh.read_positions(polls))
    assert set(task.classes) == set(polls.stop)
    assert tinymesh.study(task, arms="recent").score("recent", "accuracy") == 1


@pytest.mark.parametrize("container", [list, tuple, np.array])
@pytest.mark.parametrize("nodes", ["A09", ["A09", "A08", "T08", "A09"]], ids=["broadcast", "paired"])
def test_several_actors_give_the_forecasts_of_separate_calls(arrival_model, history, nodes, container):
    stream = arrival_model.stream(history)
    actors = [*stream.board("A09", count=3).actor, "unknown"]
    predictions = stream.predict(nodes, actor=container(actors))
    pairs = zip(np.broadcast_to(nodes, len(actors)), actors, strict=True)
    expected = pd.concat([stream.predict(node, actor=actor).to_pandas() for node, actor in pairs], ignore_index=True)
    pd.testing.assert_frame_equal(predictions.to_pandas().drop(columns="row"), expected.drop(columns="row"), rtol=1e-4)


@pytest.mark.parametrize("actors", [[], ["x", "y", "z"]])
def test_actor_count_must_match_the_node_count(arrival_model, start_time, actors):
    with pytest.raises(InputError, match=f"got {len(actors)} actors and 2 nodes"):
        arrival_model.stream().predict(["A08", "A09"], start_time, actor=actors)


@pytest.mark.parametrize("offset", [600, 10 * 3600, 365 * 86_400])
def test_snapshot_with_a_future_time_does_not_affect_valid_snapshots(arrival_model, polls, history, start_time, offset):
    reference = arrival_model.stream(history)
    stream = arrival_model.stream(history)
    snapshots = [rows for _, rows in polls[polls.feed_time.between(start_time, start_time + 150)].groupby("feed_time")]
    stray = snapshots[3]
    stream.advance(stray.assign(time=stray.time + offset, feed_time=stray.feed_time + offset))
    with pytest.warns(tinymesh.TinymeshWarning, match="parked"):
        for snapshot in snapshots:
            reference.advance(snapshot)
            stream.advance(snapshot)
    assert stream.memory.seen == reference.memory.seen
    np.testing.assert_array_equal(stream.board().prediction, reference.board().prediction)
