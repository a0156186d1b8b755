"""Simulated data in the format of Montevideo's JSON file."""

import json
import math

import numpy as np

from tinymesh.tasks.series.montevideo import RELATIVE_PATH


def simulate_bus_graph(hour_count=400, stop_count=5):
    """Return the nodes and links of a chain of stops, whose counts have a daily season."""
    rng = np.random.default_rng(0)
    season = 1.2 + np.sin(np.arange(hour_count) * math.tau / 24)
    mean_counts = np.outer(season, np.arange(stop_count) * 3.0) * rng.lognormal(0, 0.2, (hour_count, 1))
    stop_ids = [30 - 7 * index for index in range(stop_count)]
    series = rng.poisson(mean_counts).T.tolist()
    return {
        "nodes": [{"bus_stop": stop_id, "y": counts} for stop_id, counts in zip(stop_ids, series, strict=True)],
        "links": [{"source": stop_id, "target": stop_id - 7, "weight": 100.0} for stop_id in stop_ids[:-1]],
    }


def write_bus_graph(data_directory, graph):
    """Write `graph` where `tinymesh.montevideo(data_directory)` reads it, and return `data_directory`."""
    path = data_directory / RELATIVE_PATH
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(graph))
    return data_directory
