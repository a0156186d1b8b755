"""Combinators that declare a file format. A codec converts a value to JSON and tensors, and validates it on reading."""

import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tinymesh.fold.common.errors import InputError

type Tensors = dict[str, NDArray[Any]]

MAX_INTEGER = 2**63 - 1
UNSET = sentinel("UNSET")


@frozen
class Codec:
    """A pair of inverse functions.

    `encode(value, path, tensors)` returns JSON, and adds arrays to `tensors` under names derived from `path`.
    `decode(document, tensors)` returns the value, or raises `InputError`. The codec of a scalar that is stored
    unchanged also has its predicate `is_valid`, with which containers avoid both calls.
    """

    encode: Callable[[Any, str, Tensors], Any]
    decode: Callable[[Any, Tensors], Any]
    is_valid: Callable[[Any], bool] | None = None


@frozen
class StoredKey:
    """The storage of one field of a record; see `store_as`."""

    name: str
    codec: Codec
    if_absent: object
    omit_if: object


def create_mismatch_error(expected: str, document: object) -> InputError:
    """Return the error for a JSON value that is not `expected`."""
    return InputError(f"expected {expected}, got {reprlib.repr(document)}")


def declare_scalar(expected: str, is_valid: Callable[[Any], bool]) -> Codec:
    """Return the codec of a JSON scalar that satisfies `is_valid`."""

    def decode_scalar(document: Any, tensors: Tensors) -> Any:
        if not is_valid(document):
            raise create_mismatch_error(expected, document)
        return document

    return Codec(lambda value, path, tensors: value, decode_scalar, is_valid)


def declare_integer(minimum: int = -MAX_INTEGER, maximum: int = MAX_INTEGER) -> Codec:
    """Return the codec of an integer in `[minimum, maximum]`."""
    return declare_scalar(
        f"an integer from {minimum} to {maximum}", lambda value: type(value) is int and minimum <= value <= maximum
    )


def declare_choice(choices: Collection[object]) -> Codec:
    """Return the codec of one of `choices`."""
    typed_choices = [(type(choice), choice) for choice in choices]
    return declare_scalar(f"one of {list(choices)}", lambda value: (type(value), value) in typed_choices)


def is_number(value: object) -> bool:
    """Return whether `value` is a float, or an integer in the range of int64."""
    return isinstance(value, float) or (isinstance(value, int) and abs(value) <= MAX_INTEGER)


def declare_converted(codec: Codec, to_stored: Callable[[Any], Any], from_stored: Callable[[Any], Any]) -> Codec:
    """Return the codec of a value that `codec` stores in the form `to_stored(value)`."""
    return Codec(
        lambda value, path, tensors: codec.encode(to_stored(value), path, tensors),
        lambda document, tensors: from_stored(codec.decode(document, tensors)),
    )


def declare_array(kind: type[np.generic], *dimension_counts: int) -> Codec:
    """Return the codec of an array with a dtype of `kind` and one of `dimension_counts`, stored as a named tensor."""

    def encode_array(array: NDArray[Any], path: str, tensors: Tensors) -> str:
        name = path.removeprefix("/model/")
        tensors[name] = np.array(array, order="C")
        return name

    def decode_array(name: Any, tensors: Tensors) -> NDArray[Any]:
        if not isinstance(name, str) or name not in tensors:
            raise create_mismatch_error("the name of a tensor", name)
        array = tensors[name]
        is_narrow = array.dtype != np.bool_ and array.itemsize < 4
        if not np.issubdtype(array.dtype, kind) or is_narrow:
            raise InputError(f"expected a tensor of {kind.__name__}, got {array.dtype}")
        if dimension_counts and array.ndim not in dimension_counts:
            raise InputError(f"expected a tensor with ndim in {dimension_counts}, got shape {array.shape}")
        return array

    return Codec(encode_array, decode_array)


def declare_optional(codec: Codec) -> Codec:
    """Return the codec of a value of `codec`, or None."""
    is_valid = codec.is_valid
    return Codec(
        lambda value, path, tensors: None if value is None else codec.encode(value, path, tensors),
        lambda document, tensors: None if document is None else codec.decode(document, tensors),
        None if is_valid is None else lambda value: value is None or is_valid(value),
    )


def declare_tuple(codec: Codec) -> Codec:
    """Return the codec of a tuple of any length, with items of `codec`."""

    def encode_items(values: Any, path: str, tensors: Tensors) -> list[Any]:
        if codec.is_valid is not None:
            return list(values)
        return [codec.encode(value, f"{path}/{index}", tensors) for index, value in enumerate(values)]

    def decode_items(document: Any, tensors: Tensors) -> tuple[Any, ...]:
        if not isinstance(document, list):
            raise create_mismatch_error("a list", document)
        if codec.is_valid is not None and all(map(codec.is_valid, document)):
            return tuple(document)
        return tuple([codec.decode(item, tensors) for item in document])

    return Codec(encode_items, decode_items)


def declare_fixed_tuple(*codecs: Codec) -> Codec:
    """Return the codec of a tuple with one item for each of `codecs`, none of which stores tensors."""

    def encode_items(values: Any, path: str, tensors: Tensors) -> list[Any]:
        return [codec.encode(value, path, tensors) for codec, value in zip(codecs, values, strict=True)]

    def decode_items(document: Any, tensors: Tensors) -> tuple[Any, ...]:
        if not isinstance(document, list) or len(document) != len(codecs):
            raise create_mismatch_error(f"a list of {len(codecs)} items", document)
        return tuple([codec.decode(item, tensors) for codec, item in zip(codecs, document, strict=True)])

    return Codec(encode_items, decode_items)


def declare_scalar_or_tuple(codec: Codec) -> Codec:
    """Return the codec of one scalar of `codec`, or a tuple of them."""
    tuple_codec = declare_tuple(codec)
    return Codec(
        lambda value, path, tensors: value,
        lambda document, tensors: (tuple_codec if isinstance(document, list) else codec).decode(document, tensors),
    )


def declare_mapping(codec: Codec) -> Codec:
    """Return the codec of an ordered mapping from strings to values of `codec`."""

    def encode_items(values: Mapping[str, Any], path: str, tensors: Tensors) -> dict[str, Any]:
        return {name: codec.encode(value, f"{path}/{name}", tensors) for name, value in values.items()}

    def decode_items(document: Any, tensors: Tensors) -> dict[str, Any]:
        if not isinstance(document, dict):
            raise create_mismatch_error("an object", document)
        return {name: decode_entry(name, codec, item, tensors) for name, item in document.items()}

    return Codec(encode_items, decode_items)


def decode_entry(name: str, codec: Codec, document: Any, tensors: Tensors) -> Any:
    """Decode the value of the key `name`, and prefix any error with that key."""
    try:
        return codec.decode(document, tensors)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def store_as(name: str, codec: Codec, *, if_absent: object = UNSET, omit_if: object = UNSET) -> Any:
    """Declare that a field is stored under the key `name`, which must never change.

    A file that lacks the key is read as if it contained the JSON value `if_absent`; by default the field takes its own
    default. The key is not written if its JSON value equals `omit_if`, so that earlier releases can read the file.
    """
    return StoredKey(name, codec, if_absent, omit_if)


def declare_record[**Fields](record_type: Callable[Fields, object]) -> Callable[Fields, Codec]:
    """Return a function that takes `field=store_as(...)` for each stored field of `record_type`, and returns its codec.

    Keys are written in argument order. Fields that share a key must have equal stored values.
    """

    def create_codec(**keys: StoredKey) -> Codec:
        key_names = {key.name for key in keys.values()}

        def encode_record(value: Any, path: str, tensors: Tensors) -> dict[str, Any]:
            document = {}
            for field_name, key in keys.items():
                item = getattr(value, field_name)
                if key.codec.is_valid is None:
                    item = key.codec.encode(item, f"{path}/{key.name}", tensors)
                if key.omit_if is UNSET or item != key.omit_if:
                    document[key.name] = item
            return document

        def decode_record(document: Any, tensors: Tensors) -> object:
            if not isinstance(document, dict):
                raise create_mismatch_error("an object", document)
            if not key_names.issuperset(document):
                raise InputError(f"unknown key {reprlib.repr(min(document.keys() - key_names))}")
            fields = {}
            for field_name, key in keys.items():
                item = document.get(key.name, key.if_absent)
                if key.codec.is_valid is not None and key.codec.is_valid(item):
                    fields[field_name] = item
                elif item is not UNSET:
                    fields[field_name] = decode_entry(key.name, key.codec, item, tensors)
            return record_type(**fields)  # type: ignore[call-arg]

        return Codec(encode_record, decode_record)

    return create_codec  # type: ignore[return-value]


BOOLEAN = declare_scalar("a boolean", lambda value: isinstance(value, bool))
STRING = declare_scalar("a string", lambda value: isinstance(value, str))
ID = declare_scalar("a string or an integer", lambda value: isinstance(value, str | int))
INTEGER = declare_integer()
COUNT = declare_integer(0)
FLOAT = declare_scalar("a number", is_number)
FINITE_FLOAT = declare_scalar("a number in the range of int64", lambda value: is_number(value) and abs(value) < 2**63)
FRACTION = declare_scalar("a number from 0 to 1", lambda value: is_number(value) and 0 <= value <= 1)
POSITIVE_FLOAT = declare_scalar("a positive number", lambda value: is_number(value) and value > 0)
STRINGS = declare_tuple(STRING)
IDS = declare_tuple(ID)
FLOATS = declare_tuple(FLOAT)
INTEGER_VECTOR = declare_array(np.signedinteger, 1)
FLOAT_VECTOR = declare_array(np.floating, 1)
FLOAT_MATRIX = declare_array(np.floating, 2)
