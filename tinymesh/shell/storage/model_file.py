"""A model, with an optional stream checkpoint, as one safetensors file. Loading executes no code from the file."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from tinymesh.fold.common.errors import InputError
from tinymesh.shell.nn.heads import Head
from tinymesh.shell.storage.atomic_write import write_atomically
from tinymesh.shell.storage.codecs import Tensors
from tinymesh.shell.storage.migration_v1 import migrate_model
from tinymesh.shell.storage.schema import STORED_MODEL, StoredModel
from tinymesh.shell.storage.validation import validate_checkpoint, validate_model

FORMAT_VERSION = 3
RECORD_TENSOR = "record"
METADATA_KEY = "tinymesh"
DECODING_ERRORS = LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError


def compute_checksum(tensors: Mapping[str, NDArray[np.generic]]) -> str:
    """Return the SHA-256 of the names, dtypes, shapes and content of `tensors`."""
    checksum = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        checksum.update(tensor.tobytes())
    return checksum.hexdigest()


def serialize_model(stored_model: StoredModel) -> bytes:
    """Return the content of the file for `stored_model`."""
    tensors: Tensors = {}
    record = STORED_MODEL.encode(stored_model, "", tensors)
    tensors[RECORD_TENSOR] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    metadata = json.dumps({"version": FORMAT_VERSION, "sha256": compute_checksum(tensors)})
    return safetensors.numpy.save(tensors, {METADATA_KEY: metadata})


def save_model(path: Path, stored_model: StoredModel) -> None:
    """Write `stored_model` to `path` atomically."""
    write_atomically(path, serialize_model(stored_model))


def read_tensors(path: Path) -> tuple[int, Tensors]:
    """Return the format version and the tensors of the file at `path`, after verifying its checksum."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})[METADATA_KEY])
            tensors: Tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version = int(metadata["version"])
    except (safetensors.SafetensorError, *DECODING_ERRORS) as error:
        raise InputError(f"{path} is truncated, or is not a tinymesh model: {error}") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade tinymesh"
        )
    if metadata.get("sha256") != compute_checksum(tensors):
        raise InputError(f"{path} is damaged: its tensors do not match its checksum")
    return version, tensors


def load_model(path: Path, head: Head | None = None) -> StoredModel:
    """Read and validate the file at `path`. `head` is needed only by a format 1 model with a custom head."""
    version, tensors = read_tensors(path)
    try:
        record = json.loads(tensors[RECORD_TENSOR].tobytes())
        stored_model: StoredModel
        stored_model = migrate_model(record, tensors, head) if version == 1 else STORED_MODEL.decode(record, tensors)
        validate_model(stored_model.model)
        if stored_model.checkpoint is not None:
            validate_checkpoint(stored_model.checkpoint, stored_model.model)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except DECODING_ERRORS as error:
        raise InputError(f"{path} is damaged, or from a later release: its record does not describe a model") from error
    return stored_model
