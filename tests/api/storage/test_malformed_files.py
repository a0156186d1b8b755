"""A truncated, corrupted or crafted model file raises `InputError` when it is loaded."""

import json
import math
import pickle

import numpy as np
import pytest
import safetensors.numpy
from toolz import get_in

import tinymesh
from tests.stored import format_1, format_2
from tinymesh.fold import InputError
from tinymesh.shell.storage.model_file import compute_checksum

VALID_CONTENT = (format_2.DIRECTORY / "gap-topology.safetensors").read_bytes()
ROUTES = "features/quantity/learned"


def read_tensors(name):
    """Return the format version and the tensors of the stored file `name`."""
    version = 1 if name.startswith("format-1") else 2
    directory = format_1.DIRECTORY if version == 1 else format_2.DIRECTORY
    return version, safetensors.numpy.load_file(directory / f"{name}.safetensors")


def write_tensors(directory, version, tensors):
    """Write a model file with a valid checksum, and return its path."""
    metadata = json.dumps({"version": version, "sha256": compute_checksum(tensors)})
    safetensors.numpy.save_file(tensors, directory / "model", {"tinymesh": metadata})
    return directory / "model"


def encode_record(text):
    return np.frombuffer(text.encode(), np.uint8)


def replace_record_value(tensors, key_path, value):
    """Return `tensors` with `value` at the slash-separated `key_path` of their record."""
    record = json.loads(tensors["record"].tobytes())
    *parent_keys, key = (int(key) if key.isdigit() else key for key in key_path.split("/"))
    get_in(parent_keys, record, no_default=True)[key] = value
    return tensors | {"record": encode_record(json.dumps(record))}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(VALID_CONTENT[:-10], "truncated", id="truncated"),
        pytest.param(pickle.dumps(print), "not a tinymesh model", id="pickle"),
        pytest.param(safetensors.numpy.save({"weight": np.zeros(1)}), "not a tinymesh model", id="no metadata"),
        pytest.param(VALID_CONTENT[:-1] + bytes([VALID_CONTENT[-1] ^ 1]), "damaged", id="flipped bit"),
    ],
)
def test_corrupted_file_is_rejected(content, message, tmp_path):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(InputError, match=message):
        tinymesh.load(tmp_path / "model")


@pytest.mark.parametrize(("version", "message"), [(4, "format version 4"), (math.inf, "not a tinymesh model")])
def test_unsupported_version_is_rejected(version, message, tmp_path):
    _, tensors = read_tensors("gap-topology")
    with pytest.raises(InputError, match=message):
        tinymesh.load(write_tensors(tmp_path, version, tensors))


def test_deeply_nested_record_is_rejected(tmp_path):
    with pytest.raises(InputError, match="does not describe a model"):
        tinymesh.load(write_tensors(tmp_path, 2, {"record": encode_record("[" * 1_000_000)}))


@pytest.mark.parametrize(
    ("name", "key_path", "value", "message"),
    [
        ("gap-actor", "model/features/inputs/events", ["novel"], "the feature 'novel'"),
        ("gap-actor", "model/features/novel", 1, "unknown key 'novel'"),
        ("gap-actor", "model/features/schema/rate", "fast", "model: features: schema: rate: expected"),
        ("gap-actor", "model/features/reach/candidates", 10**8, "candidates: expected an integer from 1 to 16"),
        ("gap-actor", "model/features/reach", None, "expected the parts"),
        ("gap-actor", "model/features/known/nodes", [], "the number of nodes"),
        ("gap-actor", "model/learned/last", -math.inf, "last: expected a number"),
        ("gap-actor", "model/levels", [0.1, 0.3, 0.5, 0.9], "the outputs of the head"),
        ("gap-actor", "model/calibration", [1.0], "calibration scales"),
        ("gap-actor", "model/network/embedding", 10**9, "the shape of the weight 'embedding'"),
        ("gap-actor", "model/network/head/outputs/output", 10**9, "operand and output ids"),
        ("gap-actor", "model/network/memories/node/size", 10**9, "must be"),
        ("gap-actor", "model/network/memories/node/hidden", 10**9, "the hidden size"),
        ("gap-actor", "progress/memory/nodes/0/state/hidden", [0.0], "stored node state"),
        ("gap-actor", "progress/held/0/value", [1.0], "values of a stored event"),
        ("gap-actor", "model/features/schema/events", None, "must have event columns"),
        ("gap-actor", "model/features/schema/events/values", ["load"], "the number of value columns"),
        ("gap-topology", "model/network/shapes", [["varies", [2 * 10**9]], ["varies", [1]]], "distinct weight names"),
        ("timestamp-jump", "progress/leap", [], "after a timestamp jump"),
        ("queries-count", "model/features/anchor/carry", 1e12, "carry: expected a number from 0 to 1"),
        ("format-1-actor", "model/network/node/inputs", 10**9, "a layer must have"),
        ("format-1-actor", "model/network/slots", 10**9, "the number of candidates"),
        ("format-1-actor", "model/network/activation", "numpy", "expected one of"),
    ],
)
def test_invalid_record_value_is_rejected(name, key_path, value, message, tmp_path):
    version, tensors = read_tensors(name)
    with pytest.raises(InputError, match=message):
        tinymesh.load(write_tensors(tmp_path, version, replace_record_value(tensors, key_path, value)))


@pytest.mark.parametrize(
    ("name", "tensor_name", "value", "message"),
    [
        ("gap-memory", "features/relation/source", 10**9, "the node of an edge"),
        ("gap-memory", "features/relation/weight", 0, "the weight of an edge"),
        ("gap-actor", "features/reach/target", 10**9, "the node of a reach edge"),
        ("gap-actor", "features/embedded", -1, "an embedding row"),
        ("queries-count", "features/hop_scale/spread", 0, "a scaler's scale"),
        ("gap-actor", "network/head", 10**6, "the graph of the head is malformed"),
        ("wait-timetable", "features/timetable/node", 10**9, "a timetable node"),
        ("arrival-timetable", f"{ROUTES}/depth", 10**9, "the depth of a leg"),
        ("arrival-timetable", f"{ROUTES}/before", 0, "that of its parent"),
        ("series", "tables/horizon", 1e9, "the horizon"),
        ("series", "tables/horizon", 1, "covariates of the series"),
        ("series", "tables/steps", 1e9, "a season"),
        ("series", "tables/columns", 7, "the columns"),
        ("series", "tables/stream_steps", math.nan, "a step of the stream"),
    ],
)
def test_out_of_range_tensor_is_rejected(name, tensor_name, value, message, tmp_path):
    version, tensors = read_tensors(name)
    tensors[tensor_name] = np.full_like(tensors[tensor_name], value)
    with pytest.raises(InputError, match=message):
        tinymesh.load(write_tensors(tmp_path, version, tensors))


@pytest.mark.parametrize(
    ("tensor_name", "tensor", "message"),
    [
        ("weights/head.out.weight", np.zeros((3, 128), np.float32), "the shape of the weight 'head.out.weight'"),
        ("features/anchor/temporal/by_node", np.zeros((1, 1)), "the medians by node"),
        ("features/flags", np.zeros((0, 10**9), bool), "the one-hot table"),
        ("features/reach/source", np.zeros(12), "expected a tensor of signedinteger"),
        ("marginal", np.zeros(2), "marginal quantiles"),
    ],
)
def test_tensor_of_wrong_shape_or_dtype_is_rejected(tensor_name, tensor, message, tmp_path):
    version, tensors = read_tensors("gap-actor")
    with pytest.raises(InputError, match=message):
        tinymesh.load(write_tensors(tmp_path, version, tensors | {tensor_name: tensor}))


def test_graph_with_huge_outer_product_is_rejected(tmp_path):
    version, tensors = read_tensors("gap-topology")
    size = 20_000
    nodes = [["dot", size**2, "", [[1, size, 1], [1, size, 1]]]]
    graph = {"nodes": nodes, "outputs": {"output": 1}, "constants": [1.0], "ids": "network/head"}
    tensors["network/head"] = np.full(2 * size + 1, -1, np.int32)
    with pytest.raises(InputError, match="the number of values in the graph"):
        tinymesh.load(write_tensors(tmp_path, version, replace_record_value(tensors, "model/network/head", graph)))


def test_huge_count_forecast_is_rejected_before_its_quantiles_are_summed(tmp_path):
    version, tensors = read_tensors("queries-count")
    tensors["features/anchor/temporal/by_node"] = np.full_like(tensors["features/anchor/temporal/by_node"], 1e12)
    model = tinymesh.load(write_tensors(tmp_path, version, tensors))
    with pytest.raises(InputError, match="forecast mean must be at most"):
        format_2.CASES["queries-count"].predict_batch(model)
