"""Text ids match exactly, and numbers match by value, for a single id and for a table alike."""

import pickle

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tinymesh import InputError
from tinymesh.tasks.io.id_matching import create_id_matcher, match_ids, match_reference_ids
from tinymesh.tasks.io.log import align_timetable_ids

KNOWN_IDS = ["007", "1.1", "2.50", "Red:07", "01:02", "3.0", "padded "]


def read_nodes(*columns):
    """Return the node ids of a table whose node is in `columns`."""
    table = {f"n{index}": cells for index, cells in enumerate(columns)}
    return tinymesh.read_events(table | {"t": range(len(columns[0]))}, time="t", node=list(table)).events.names.nodes


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ((7,), "007"),
        ((7.0,), "007"),
        ((np.int32(7),), "007"),
        ((2.5,), "2.50"),
        ((8,), "8"),
        (("7",), "7"),
        (("07",), "07"),
        (("1.10",), "1.10"),
        (("2.5",), "2.5"),
        (("3.0",), "3.0"),
        (("padded",), "padded "),
        (("Red", 7), "Red:07"),
        (("Red", "7"), "Red:7"),
        (("01", 2), "01:02"),
        (("1", 2), "1:2"),
    ],
    ids=repr,
)
def test_single_id_and_table_column_match_equally(cells, expected):
    assert create_id_matcher(KNOWN_IDS)(cells if len(cells) > 1 else cells[0]) == expected
    assert match_ids(read_nodes(*([cell] for cell in cells)), KNOWN_IDS) == (expected,)


def test_number_with_two_known_spellings_is_rejected():
    with pytest.raises(InputError, match="'1' could be '01' or '001'"):
        create_id_matcher(["01", "001"])(1)


def test_distinct_ids_stay_distinct():
    assert match_ids(["007", 7, 8], ["007", "008"]) == ("007", "7", "008")


def test_numeric_origin_survives_pickling():
    assert match_ids(pickle.loads(pickle.dumps(read_nodes(["Red"], [7]))), KNOWN_IDS) == ("Red:07",)


@pytest.mark.parametrize(
    ("ids", "event_cells", "expected"),
    [(["001"], [1], ("1",)), (["001"], ["1"], ("001",)), (["001", "1"], [1], ("001", "1"))],
)
def test_reference_text_matches_only_numeric_event_ids(ids, event_cells, expected):
    assert match_reference_ids(ids, read_nodes(event_cells)) == expected


def test_timetable_matches_events_that_lost_their_leading_zeros():
    events, timetable = (tinymesh.read_events({"t": [1], "n": [node]}, time="t", node="n") for node in (1, "001"))
    assert align_timetable_ids(timetable, events.events.names).events.names.nodes == ("1",)


def test_float_ids_from_a_column_with_nan_are_integers():
    frame = pd.DataFrame({"t": [1, 2], "n": [7, 7], "a": [10, None]})
    log = tinymesh.read_events(frame, time="t", node="n", actor="a")
    assert [(event.node, event.actor) for event in log.events.records()] == [("7", "10"), ("7", None)]


def test_colliding_composite_nodes_are_rejected():
    with pytest.raises(InputError, match="both be called 'a:b:c'"):
        read_nodes(["a:b", "a"], ["c", "b:c"])
