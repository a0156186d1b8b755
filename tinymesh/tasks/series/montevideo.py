"""Hourly bus inflow in Montevideo: STM's open data, as curated in PyTorch Geometric Temporal."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from attrs import evolve, frozen
from toolz import frequencies

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import DownloadError, InputError
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.records import normalize_id
from tinymesh.fold.task import Task
from tinymesh.tasks.io.download import download_file, resolve_data_directory
from tinymesh.tasks.io.files import compute_checksum
from tinymesh.tasks.series.task import from_series
from tinymesh.tasks.series.validation import validate_series_values

RELATIVE_PATH = "montevideo/montevideo_bus.json"
URL = (
    "https://raw.githubusercontent.com/benedekrozemberczki/pytorch_geometric_temporal/"
    "fe555bc30ee197755c4b58a89407033a5f383415/dataset/montevideo_bus.json"
)
SHA256 = "37d9c6286d474077b5c05173c1570c4da42c387013116daa8862c7a6cab86a75"
MAX_FILE_BYTES = 128 * 2**20


@frozen(eq=False)
class BusNetwork:
    """The `[hours, stops]` passenger counts, the stop ids, and the (source, destination) links."""

    counts: FloatArray
    stops: tuple[str, ...]
    links: tuple[tuple[str, str], ...]


def montevideo(data: str | Path | None = None, *, horizon: int = 1) -> Task:
    """Create the task of forecasting the hourly passenger count at each of Montevideo's bus stops.

    Args:
        data: The data directory; by default `TINYMESH_DATA`, else the cache. If it has no
            `montevideo/montevideo_bus.json`, the file is downloaded and verified against a pinned checksum.
        horizon: The number of hours to forecast from each cutoff.

    Returns:
        The `from_series` task of the `[744, 675]` counts, with the links as edges.

    Raises:
        InputError: If the file or `horizon` is invalid.
        DownloadError: If the download fails or has a different checksum.
    """
    path = resolve_data_directory(data) / RELATIVE_PATH
    if not path.exists():
        download_file(URL, path, verify_checksum)
    network = read_bus_network(path)
    facts: dict[str, Json] = {
        "provider": "Montevideo's STM open data, as curated in PyTorch Geometric Temporal",
        "sources": {RELATIVE_PATH: compute_checksum(path)},
    }
    task = from_series(
        network.counts,
        horizon=horizon,
        nodes=network.stops,
        edges=list(network.links),
        title="Montevideo bus inflow",
        facts=facts,
    )
    return evolve(task, unit="passengers")


def verify_checksum(path: Path) -> None:
    """Raise `DownloadError` unless the file at `path` has the checksum `SHA256`."""
    if (actual := compute_checksum(path)) != SHA256:
        raise DownloadError(f"expected the SHA-256 checksum {SHA256}, got {actual}")


def read_bus_network(path: Path) -> BusNetwork:
    """Read and validate the node-link JSON file at `path`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        graph = json.loads(path.read_bytes())
        stops = tuple(_parse_stop_id(node["bus_stop"]) for node in graph["nodes"])
        stop_series = [node["y"] for node in graph["nodes"]]
        links = tuple((_parse_stop_id(link["source"]), _parse_stop_id(link["target"])) for link in graph["links"])
        distances = np.array([link.get("weight", 1) for link in graph["links"]], np.float64)
        lengths = sorted(set(map(len, stop_series)))
        counts = np.array(stop_series, np.float64).T if len(lengths) == 1 else None
    except KeyError as error:
        raise InputError(f"{path} is missing the required field {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot parse {path} as a JSON object of nodes and links: {error}") from None
    if counts is None:
        raise InputError(f"the 'y' series in {path} must have equal lengths, got {lengths[:5]}")
    if not np.isfinite(distances).all():
        raise InputError(f"{path} has a link whose weight is not a finite number")
    network = BusNetwork(counts, stops, links)
    _validate_network(network, path)
    return network


def _parse_stop_id(value: object) -> str:
    if not isinstance(value, str | int | float) or (stop_id := normalize_id(value)) is None:
        raise ValueError(f"a stop id must be a number or a non-empty string, got {value!r:.50}")
    return stop_id


def _validate_network(network: BusNetwork, path: Path) -> None:
    _validate_unique(network.stops, "stop", path)
    _validate_unique(network.links, "link", path)
    if unknown_stops := {*link for link in network.links} - set(network.stops):
        raise InputError(f"{path} has a link to the unknown stop {min(unknown_stops)}")
    if (validate_series_values(network.counts, network.stops) < 0).any():
        raise InputError(f"{path} has a negative passenger count: {network.counts.min():g}")


def _validate_unique(items: Iterable[object], item_name: str, path: Path) -> None:
    if duplicates := [item for item, count in frequencies(items).items() if count > 1]:
        raise InputError(f"{path} has a duplicate {item_name}: {duplicates[0]}")
