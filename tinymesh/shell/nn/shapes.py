"""The sizes of a decoder's inputs, and validation of the shapes that custom parts return."""

from attrs import frozen
from tinygrad import Tensor

from tinymesh.fold.common.errors import InputError


@frozen
class DecoderSizes:
    """The sizes of a decoder.

    Attributes:
        context: The number of a query's input columns, of which the last `priors` are added to the logits.
        embedding: The size of a node's embedding.
        hidden: The size of a memory's state; zero without memory.
        slots: The number of candidates of a query, each with `candidate_input_size` columns.
        levels: The quantile levels to output; empty for a point forecast or for logits.
        classes: The number of logits; zero for numbers.
    """

    context: int
    embedding: int = 0
    hidden: int = 0
    slots: int = 0
    candidate_input_size: int = 0
    levels: tuple[float, ...] = ()
    classes: int = 0
    priors: int = 0


def require_shape(part_name: str, result: object, *shape: object) -> Tensor:
    """Return the `result` of the part `part_name` if it is a tensor of `shape`, and otherwise raise `InputError`."""
    if not isinstance(result, Tensor) or result.shape != shape:
        actual = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(
            f"{part_name} must give {list(shape)} for a batch of {shape[0]}, a row for each sample, but gave {actual}"
        )
    return result
