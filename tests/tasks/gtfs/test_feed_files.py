"""Archive layouts and file syntax of a GTFS feed."""

import zipfile

import pytest

from tests.tasks.gtfs.builders import FEED_FILES, FEED_SCHEDULE, STOP_TIMES_HEADER, read_schedule, write_feed
from tinymesh import InputError


def write_archive(path, prefix=""):
    """Write `FEED_FILES` with a byte order mark, CRLF, reversed columns and padding, plus macOS metadata."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"__MACOSX/{prefix}._trips.txt", "\0")
        for name, text in FEED_FILES.items():
            lines = [", ".join(line.split(",")[::-1]) for line in text.splitlines()]
            archive.writestr(f"{prefix}{name}.txt", "\ufeff" + "\r\n".join(lines))
    return path


@pytest.mark.parametrize("prefix", ["", "it's a feed/", "export/2024/gtfs/", "export\\gtfs\\"])
def test_archive_from_windows_or_macos_is_read(tmp_path, prefix):
    assert read_schedule(write_archive(tmp_path / "feed.zip", prefix)) == FEED_SCHEDULE


def test_truncated_archive_is_rejected(tmp_path):
    path = write_archive(tmp_path / "feed.zip")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="not a complete zip file"):
        read_schedule(path)


def test_feed_is_found_in_a_nested_directory(tmp_path):
    write_feed(tmp_path / "export/2024/gtfs")
    (tmp_path / "stops.txt").write_text("an unrelated note")
    assert read_schedule(tmp_path) == FEED_SCHEDULE


def test_several_nested_feeds_are_rejected(tmp_path):
    write_feed(tmp_path / "bus")
    write_feed(tmp_path / "rail/gtfs")
    with pytest.raises(InputError, match="several feeds, such as bus and rail/gtfs"):
        read_schedule(tmp_path)


def test_rows_may_omit_trailing_optional_fields(tmp_path):
    stop_times = FEED_FILES["stop_times"].replace(",\n", "\n", 2)
    write_feed(tmp_path, stop_times=stop_times, stops="stop_id,parent_station\nb\na,A\nA\n")
    assert read_schedule(tmp_path, stations=True) == [(0, "A", "01"), *FEED_SCHEDULE[1:]]


@pytest.mark.parametrize(
    ("row", "message"),
    [("01,8:00:00,8:00:00,a", "'stop_sequence': the cell is empty"), ("01,8:00:00,8:00:00,a,b,1,5", "more cells")],
)
def test_row_without_required_field_or_with_extra_field_is_rejected(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read_schedule(write_feed(tmp_path, stop_times=f"{STOP_TIMES_HEADER}01,7:00:00,,c,0,\n{row}\n"))


def test_other_encoding_must_be_named(tmp_path):
    write_feed(tmp_path)
    (tmp_path / "stops.txt").write_text("stop_id,parent_station\na,Łódź\n", "cp1250")
    with pytest.raises(InputError, match="encoding"):
        read_schedule(tmp_path, stations=True)
    assert read_schedule(tmp_path, stations=True, encoding="cp1250")[0] == (0, "Łódź", "01")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_corrupt_compressed_member_is_rejected(tmp_path, method):
    path = tmp_path / "feed.zip"
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("trips.txt", FEED_FILES["trips"])
    content = bytearray(path.read_bytes())
    content[43:53] = b"\xff" * 10  # The member's data starts at byte 39.
    path.write_bytes(content)
    with pytest.raises(InputError, match="cannot read"):
        read_schedule(path)
