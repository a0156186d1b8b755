"""Delimited text files in the layouts and encodings that users save."""

import gzip
from datetime import datetime, timedelta, timezone

import pandas as pd
import pytest

import tinymesh
from tests.synthetic_logs import format_csv, simulate_shuttles
from tinymesh import InputError
from tinymesh.tasks.io import delimited
from tinymesh.tasks.io.loading import load_table

TABLE = simulate_shuttles(trips=12, stops=3)
TABLE["stop"][TABLE["stop"] == "s1"] = "Zürich Süd"
COLUMNS = {"time": "time", "node": "stop", "actor": "trip", "category": "line", "value": "load"}
CLEAN = format_csv(TABLE)
SPACE_DELIMITED = pd.DataFrame(TABLE).to_csv(sep=" ", index=False)


def read_records(source, **options):
    log = tinymesh.read_events(source, **COLUMNS | options)
    return list(log.events.records()), log.schema.ticks_per_second


def format_times(time_format, offset_hours=0):
    """Return `TABLE` as CSV with its times in `time_format`."""
    zone = timezone(timedelta(hours=offset_hours))
    times = [datetime.fromtimestamp(seconds, zone).strftime(time_format) for seconds in TABLE["time"].tolist()]
    return format_csv({**TABLE, "time": times})


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="events.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


VARIANTS = {
    "clean": CLEAN,
    "semicolons with decimal commas": format_csv(TABLE, ";").replace(".", ","),
    "tabs": format_csv(TABLE, "\t"),
    "BOM": "\ufeff" + CLEAN,
    "CRLF": format_csv(TABLE, ending="\r\n"),
    "CR": format_csv(TABLE, ending="\r"),
    "mixed line endings": CLEAN.replace("\n", "\r\n", 5),
    "as many CR as LF endings": CLEAN.replace("\n", "\r", 18).rstrip(),
    "quote in the title": '"Big Apple, 5 lines\n' + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n", 3) + "\n\n",
    "title": "Departures, by stop\nexported by time\n\n" + CLEAN,
    "title with the column names": "time stop trip line load\n" + CLEAN,
    "other letter case": CLEAN.replace("time,stop,trip", " Time ,STOP,Trip"),
    "spaces after commas": format_csv(TABLE, ", "),
    "trailing delimiters": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "quotes": format_csv({f'"{name}"': [f'"{cell}"' for cell in cells] for name, cells in TABLE.items()}),
    "space-delimited": SPACE_DELIMITED,
    "aligned with spaces": SPACE_DELIMITED.replace(" t", "    t").replace("\n", " \n  "),
    "space-delimited with a title": "load by time and stop of each trip and line\n" + SPACE_DELIMITED,
    "commented header with spaces": "# Nodes: 3 Edges: 2\n# " + SPACE_DELIMITED,
    "commented header with tabs": "# Nodes: 3 Edges: 2\n# " + format_csv(TABLE, "\t"),
    "comment after the header": "# " + SPACE_DELIMITED.replace("\n", "\n# one row per event\n", 1),
    "reversed rows": format_csv({name: cells[::-1] for name, cells in TABLE.items()}),
    "ISO": format_times("%Y-%m-%dT%H:%M:%S"),
    "ISO with a space": format_times("%Y-%m-%d %H:%M:%S.000"),
    "ISO with Z": format_times("%Y-%m-%dT%H:%M:%SZ"),
    "ISO with an offset": format_times("%Y-%m-%dT%H:%M:%S%:z", offset_hours=-4.5),
    "day first": format_times("%d.%m.%Y %H:%M:%S"),
    "month first": format_times("%m/%d/%Y %I:%M:%S %p"),
    "month name": format_times("%d %b %Y %H:%M:%S"),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_variant_equals_the_clean_table(write_file, content):
    assert read_records(write_file(content)) == read_records(TABLE)


def test_clean_table_has_every_row():
    records, _ = read_records(TABLE)
    assert [record.time for record in records] == sorted(TABLE["time"])


def test_gzip_file_equals_the_clean_table(write_file):
    assert read_records(write_file(gzip.compress(CLEAN.encode()), "events.csv.gz")) == read_records(TABLE)


@pytest.mark.parametrize("preceding_rows", [0, 30_000])
@pytest.mark.parametrize(
    ("node", "encoding"),
    [("CO₂ µg/m³ 25 ℃ Ã© ✅ 東京", "utf-8"), ("€5 é", "cp1252"), ("Łódź", "cp1250"), ("Süd", "utf-16")],
)
def test_file_is_decoded_with_the_encoding(write_file, node, encoding, preceding_rows):
    path = write_file(("t,n\n" + "1,a\n" * preceding_rows + f"2,{node}\n3,a\n").encode(encoding))
    assert set(tinymesh.read_events(path, time="t", node="n", encoding=encoding).events.names.nodes) == {"a", node}


@pytest.mark.parametrize("preceding_rows", [0, 30_000])
@pytest.mark.parametrize("encoding", ["cp1250", "utf-16", "utf-16-le", "utf-16-be"])
def test_encoding_is_not_detected(write_file, encoding, preceding_rows):
    path = write_file(("t,n\n" + "1,a\n" * preceding_rows + "2,Łódź\n").encode(encoding))
    with pytest.raises(InputError, match="set encoding"):
        tinymesh.read_events(path, time="t", node="n")


@pytest.mark.parametrize("encoding", ["no-such-codec", "base64", None])
def test_invalid_encoding_is_rejected(write_file, encoding):
    with pytest.raises(InputError, match="encoding must be"):
        tinymesh.read_events(write_file("t\n1\n"), time="t", encoding=encoding)


def test_edges_are_decoded_with_the_encoding(write_file):
    path = write_file("source,target\nŁódź,a\n".encode("cp1250"))
    assert tinymesh.read_edges(path, encoding="cp1250").nodes == ("Łódź", "a")


@pytest.mark.parametrize("text", ["t,n\n1,a\n", "\ufefft,n\r\n1,é\r\n", "A title\n\nt;n\n1;a\n"])
def test_utf8_file_is_not_copied(tmp_path, write_file, monkeypatch, text):
    monkeypatch.delattr(delimited, "tempfile")
    write_file(text)
    write_file(gzip.compress(text.encode()), "events.csv.gz")
    assert tinymesh.read_events(tmp_path, time="t", node="n").events.time.tolist() == [1, 1]


def test_single_column_with_spaces_in_its_cells_is_not_space_delimited(write_file):
    path = write_file("sorted by time\ntime\n1970-01-01 00:01\n\n1970-01-01 00:02\n")
    assert tinymesh.read_events(path, time="time").events.time.tolist() == [60, 120]


@pytest.mark.parametrize("prefix", ["", "\ufeff", "# Nodes: 2, Edges: 2\n\n"])
@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
def test_columns_without_a_header_have_positional_names(write_file, prefix, delimiter):
    path = write_file(prefix + "a b 60\nb a 120\n".replace(" ", delimiter))
    log = tinymesh.read_events(path, time="column2", node="column0")
    assert [(event.node, event.time) for event in log.events.records()] == [("a", 60), ("b", 120)]


def test_last_column_can_be_a_list_of_numbers(write_file):
    path = write_file("n,t,features\n3,0.0,0.25,-1.5,1e-3\n4,41.0,0.5,2.0,-0.25\n")
    assert [(event.node, event.time) for event in tinymesh.read_events(path, time="t", node="n").events.records()] == [
        ("3", 0),
        ("4", 41),
    ]


def test_list_column_cannot_be_selected(write_file):
    with pytest.raises(InputError, match=r"line 2: .* has more cells"):
        tinymesh.read_events(write_file("t,features\n1,0.25,-1.5\n"), time="t", value="features")


def test_short_rows_are_padded_on_request(write_file):
    table = load_table(write_file('a,b,c\n1,"x\ny"\n2,z,3\n'), ["b"], optional=["c", "d"], pad_short_rows=True)
    assert {name: column.to_pylist() for name, column in table.columns.items()} == {
        "b": ["x\ny", "z"],
        "c": [None, "3"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("t,n\n", "no rows"),
        ("t,n\n,\n", "no rows"),
        ("t,x\n1,2\n", "no column 'n'; it has 't', 'x'"),
        ("1 a\n2 b\n", "If it has no header, name its columns column0"),
        ("t,n,n\n1,2,3\n", "2 columns named"),
        ("t,n\n1,a\n2,b,c,d\n", "line 3: '2,b,c,d' has more cells"),
        ("t,n\n1,a\n2\n", "line 3: '2' has fewer cells"),
        ("1 a\n2 b\n", "If it has no header, name its columns column0"),
        ("t,n,note\n1,a,\n2,Main St, North,\n", "line 3: .* has more cells"),
        ("t,n,note\n1,Main St, North,\n2,Oak St, South,late\n", "data row 2 has more cells"),
        ("t,n,x\n1,1700,2.5,3.5\n2,1701,2.5,3.5\n", "line 2: .* has more cells"),
        ("t,n,features\n1,Main St, North,0.5\n", "line 2: .* has more cells"),
        ("t,n,features\n1,a,0.5,0.5\n2,b,7,0.5,0.5\n", "line 3: .* has more cells than the first row"),
        ("t n x\n1 a 2\n2 3\n", "line 3: .* has fewer cells"),
        ("t n x\n1 a 2\n2 Main St 3\n", "line 3: .* has more cells"),
        ('t n\n1 "a\n2 b\n', "invalid quoting"),
        ('t,n\n1,"a\n2,b\n', "line 2: .* has a quote that does not close"),
        ("t,n\n1,é\n".encode() + b"2,a\n" * 50_000 + b"3,\xe9\n", "line 50003: .* is not UTF-8"),
        ("t,n\n1," + "a" * delimited.MAX_LINE_BYTES, "line 2 is longer than the limit"),
        (b"PAR1 and no more", "cannot read"),
        (b"PK\3\4\0\0\0\1", "neither Parquet nor text"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_malformed_file_is_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        tinymesh.read_events(write_file(content), time="t", node="n")


@pytest.mark.parametrize(
    ("row", "column"), [("5,a,inf", "v"), ("5,a,much", "v"), (",a,1", "t"), ("soon,a,1", "t"), ("5,,1", "n")]
)
def test_invalid_cell_error_names_its_row_and_column(write_file, row, column):
    with pytest.raises(InputError, match=f"row 2, column '{column}'"):
        tinymesh.read_events(write_file(f"t,n,v\n1,a,1\n{row}\n9,a,2\n"), time="t", node="n", value="v")


def test_ambiguous_decimal_mark_is_rejected(write_file):
    with pytest.raises(InputError, match=r"row 1, column 'v': '1.234' could be a fraction or thousands"):
        tinymesh.read_events(write_file("t;v\n1;1.234\n2;7\n"), time="t", value="v")


@pytest.mark.parametrize(
    ("cell", "decimal", "expected"),
    [("1.234", ".", 1.234), ("1.234", ",", 1234), ("1 234,5", None, 1234.5), ("\N{MINUS SIGN}1,234.5", None, -1234.5)],
)
def test_grouped_number_is_parsed(write_file, cell, decimal, expected):
    log = tinymesh.read_events(write_file(f"t;v\n1;{cell}\n2;7\n"), time="t", value="v", decimal=decimal)
    assert log.events.values[:, 0].tolist() == [expected, 7]


def test_spreadsheet_day_numbers_need_a_unit(write_file):
    path = write_file("t\n45244.5\n45245.25\n")
    with pytest.raises(InputError, match="day number"):
        tinymesh.read_events(path, time="t")
    assert tinymesh.read_events(path, time="t", unit="s").events.time.tolist() == [45_244_500, 45_245_250]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1,007\n2,7\n3,Oak Grove-01\n", ("007", "7", "Oak Grove-01")),
        ("1,Zoë Süd\n2,Zoe\u0308\xa0Süd\n", ("Zoë Süd",)),
    ],
)
def test_ids_are_normalized_text(write_file, rows, expected):
    assert tinymesh.read_events(write_file(f"t,n\n{rows}"), time="t", node="n").events.names.nodes == expected


def test_edges_are_read_from_a_semicolon_file(write_file):
    edges = tinymesh.read_edges(write_file("Source;Target;W\ns2;s0;0,5\n"), weight="w")
    assert edges.incoming == {"s0": (("s2", 0.5),)}
