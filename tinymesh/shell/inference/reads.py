"""The inputs of a model's head as one matrix, for external learners."""

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import Float32Array
from tinymesh.shell.inference.batch_replay import MemoryStates, QueryBatch
from tinymesh.shell.inference.model import Model
from tinymesh.shell.nn.decoder import NONCONSTANT_MASK


@frozen(eq=False)
class Reads:
    """All that a model's head and pool receive.

    Attributes:
        matrix: `[queries, len(columns)]`, ready for LightGBM or PyTorch.
        columns: The name of each column.
    """

    matrix: Float32Array
    columns: tuple[str, ...]


def flatten_reads(model: Model, states: MemoryStates, batch: QueryBatch) -> Reads:
    """Return the context, states and candidates of `batch` side by side, without padding."""
    blocks = list(iterate_blocks(model, states, batch))
    matrix = np.hstack([values[: len(batch.buffers), : len(names)] for names, values in blocks])
    return Reads(matrix, tuple([*names for names, _ in blocks]))


def iterate_blocks(
    model: Model, states: MemoryStates, batch: QueryBatch
) -> Iterator[tuple[Sequence[str], Float32Array]]:
    """Yield the column names and the padded values of each block of the reads of `batch`."""
    spec = model.feature_spec
    buffers = batch.buffers
    tables = states.build_tables(batch)
    hidden_size = max((cell.hidden_size for cell in model.network.cells.values()), default=0)
    state_names = [f"state{index}" for index in range(hidden_size)]
    memories = {name: table.copy_to_host() for name, (table, _) in states.memories.items()}
    yield spec.column_names["queries"], buffers.context * model.weights[NONCONSTANT_MASK]
    if "node" in memories:
        yield state_names, memories["node"][buffers.get_state_positions(0) + 1]
    if tables.messages.host.size:
        yield [f"upstream_{name}" for name in state_names], tables.messages.copy_to_host()
    candidate_names = spec.column_names["candidates"]
    for index in range(spec.candidate_count):
        prefix = f"actor{index}_"
        yield [prefix + name for name in candidate_names], tables.candidates.host[:, index * len(candidate_names) :]
        if "actor" in memories:
            yield [prefix + name for name in state_names], memories["actor"][buffers.get_state_positions(1 + index) + 1]
