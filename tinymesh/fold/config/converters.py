"""attrs converters that validate a setting, given as a value or as command-line text."""

import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from attrs import Attribute, Converter

from tinymesh.fold.common.errors import InputError

MAX_LAYERS = 16
MAX_LAYER_WIDTH = 1024
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
ACTIVATIONS = ("tanh", "relu")


def create_converter(expectation: str, parse: Callable[[Any], object], *, optional: bool = False) -> Any:
    """Return a converter that applies `parse`, and reports a failure as "<field> must be <expectation>".

    An `optional` converter also accepts None and the text "none".
    """

    def convert_value(value: object, attribute: Attribute[Any]) -> object:
        if optional and str(value).lower() == "none":
            return None
        try:
            return parse(value)
        except TypeError, ValueError, KeyError, OverflowError:
            raise InputError(f"{attribute.name} must be {expectation}, got {value!r}") from None

    return Converter(convert_value, takes_field=True)


def parse_number(value: object, minimum: float, maximum: float) -> float:
    """Parse `value` as a number of the type of `minimum`, or raise `ValueError` outside `[minimum, maximum]`."""
    number = float(value) if isinstance(value, Real | str) and not isinstance(value, bool) else math.nan
    if not minimum <= number <= maximum or (isinstance(minimum, int) and number % 1):
        raise ValueError(value)
    return type(minimum)(number)


def create_range_converter(minimum: float, maximum: float, *, optional: bool = False) -> Any:
    """Return a converter of numbers in `[minimum, maximum]`, which must be integers if `minimum` is an int."""
    number_type = "an integer" if isinstance(minimum, int) else "a number"
    return create_converter(
        f"{number_type} from {minimum} to {maximum}",
        lambda value: parse_number(value, minimum, maximum),
        optional=optional,
    )


def parse_layer_widths(value: object) -> tuple[float, ...]:
    """Parse one width, an iterable of widths, or text such as "64,32"."""
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    items = value if isinstance(value, Iterable) else [value]
    widths = tuple(parse_number(item, 1, MAX_LAYER_WIDTH) for item in items)
    if len(widths) > MAX_LAYERS:
        raise ValueError(value)
    return widths


def parse_boolean(value: object) -> bool:
    """Parse a bool, or one of the keys of `BOOLEANS` in any case."""
    return BOOLEANS[str(value).lower()]


def parse_activation(value: object) -> str:
    """Parse the name of one of `ACTIVATIONS`, in any case."""
    if (name := str(value).lower()) not in ACTIVATIONS:
        raise ValueError(value)
    return name


WIDTHS_CONVERTER = create_converter(
    f"up to {MAX_LAYERS} layer widths, each an integer from 1 to {MAX_LAYER_WIDTH}", parse_layer_widths
)
BOOLEAN_CONVERTER = create_converter("true or false", parse_boolean)
OPTIONAL_BOOLEAN_CONVERTER = create_converter("true, false or None", parse_boolean, optional=True)
ACTIVATION_CONVERTER = create_converter("'tanh' or 'relu'", parse_activation)
