"""The decoder block of each `ContextReader`: how the states and candidates that it reads reach the head."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, override

from tinygrad import Tensor, nn

from tinymesh.fold.features.candidates import ESTIMATE_COLUMN, PRESENT_COLUMN
from tinymesh.fold.readers import CandidateActors, NamedActor, NeighborMessages
from tinymesh.shell.compiler.tracing import Shape
from tinymesh.shell.nn.heads import ZeroInitLinear
from tinymesh.shell.nn.pools import Pool, PoolModule
from tinymesh.shell.nn.shapes import DecoderSizes, require_shape

CANDIDATE_WIDTH = 32
POOLED_WIDTH = CANDIDATE_WIDTH + 1

type GraphInputs = Mapping[str, Tensor]


class ContextBlock:
    """The base block, which reads the state of the query's node and nothing else.

    `base_width` is the width of the query's own columns and embedding. `modules` holds the block's weights by their
    stored names, and `parts` names the parts that the user can replace. With `encodes_time`, each cell is wrapped in
    a `TimeEncodedCell`.
    """

    parts: ClassVar[tuple[str, ...]] = ()
    encodes_time: ClassVar[bool] = False

    def __init__(self, sizes: DecoderSizes, base_width: int, pool: Pool) -> None:
        self.sizes = sizes
        self.base_width = base_width
        self.modules: dict[str, Any] = {}

    @classmethod
    def get_input_shapes(cls, sizes: DecoderSizes, state_size: int, *, trains_cells: bool) -> dict[str, Shape]:
        """Return one sample's shape in each graph input that the block reads, for states padded to `state_size`."""
        return {"node": (1, state_size)}

    @property
    def width(self) -> int:
        """The number of columns that the head receives."""
        return self.base_width + self.sizes.hidden

    def select_states(self, inputs: GraphInputs) -> list[Tensor]:
        """Return the tensors `[batch, columns]` of `inputs` that follow the query's own columns."""
        return [inputs["node"][:, 0, : self.sizes.hidden]] if self.sizes.hidden else []

    def __call__(self, query: Tensor, inputs: GraphInputs) -> tuple[Tensor, Tensor | float]:
        """Return the head's input `[batch, width]`, and an estimate `[batch]` to add to its median."""
        return query, 0


class NeighborMessagesBlock(ContextBlock):
    """Reads the node's state and the weighted mean of its neighbors' states."""

    encodes_time: ClassVar[bool] = True

    @classmethod
    @override
    def get_input_shapes(cls, sizes: DecoderSizes, state_size: int, *, trains_cells: bool) -> dict[str, Shape]:
        return {"node": (2 if trains_cells else 1, state_size), "messages": (state_size,)}

    @property
    @override
    def width(self) -> int:
        return self.base_width + 2 * self.sizes.hidden

    @override
    def select_states(self, inputs: GraphInputs) -> list[Tensor]:
        if not (hidden_size := self.sizes.hidden):
            return []
        # Training also reads one message, sampled by weight, whose gradient is an unbiased estimate of the mean's.
        sampled = inputs["node"][:, -1, :hidden_size]
        gradient_term = sampled - sampled.detach() if inputs["node"].shape[1] > 1 else 0
        return [*super().select_states(inputs), inputs["messages"][:, :hidden_size] + gradient_term]


class CandidateEncoder:
    """Encodes each candidate conditioned on the query. The last column is its estimate of the residual.

    A learned null candidate, `nobody`, comes first, so that a pool's mask is never empty.
    """

    def __init__(self, query_width: int, candidate_width: int) -> None:
        self.query = nn.Linear(query_width, CANDIDATE_WIDTH, bias=False)
        self.first = nn.Linear(candidate_width, CANDIDATE_WIDTH)
        self.second = nn.Linear(CANDIDATE_WIDTH, CANDIDATE_WIDTH)
        self.correction = ZeroInitLinear(CANDIDATE_WIDTH, 1)
        self.nobody = Tensor.zeros(POOLED_WIDTH)

    def __call__(self, query: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encodings `[batch, 1 + candidates, POOLED_WIDTH]`, and the mask of those that are present."""
        hidden = self.second((self.first(candidates) + self.query(query).unsqueeze(1)).relu()).relu()
        estimate = candidates[..., ESTIMATE_COLUMN : ESTIMATE_COLUMN + 1] + self.correction(hidden)
        encodings = hidden.cat(estimate, dim=-1)
        null_encoding = self.nobody.expand(candidates.shape[0], 1, -1)
        return null_encoding.cat(encodings, dim=1), candidates[..., PRESENT_COLUMN].pad((1, 0), value=1.0) > 0


class CandidateActorsBlock(ContextBlock):
    """Reads the node's state, and pools the encoded candidates."""

    parts: ClassVar[tuple[str, ...]] = ("pool",)

    def __init__(self, sizes: DecoderSizes, base_width: int, pool: Pool) -> None:
        super().__init__(sizes, base_width, pool)
        encoder = CandidateEncoder(base_width + sizes.hidden, sizes.candidate_input_size + sizes.hidden)
        self.modules = {"candidates": encoder, "pool": create_pool_module(pool)}

    @classmethod
    @override
    def get_input_shapes(cls, sizes: DecoderSizes, state_size: int, *, trains_cells: bool) -> dict[str, Shape]:
        return {
            "node": (1, state_size),
            "slots": (sizes.slots, sizes.candidate_input_size),
            "actor": (sizes.slots, state_size),
        }

    @property
    @override
    def width(self) -> int:
        return self.base_width + self.sizes.hidden + POOLED_WIDTH

    @override
    def __call__(self, query: Tensor, inputs: GraphInputs) -> tuple[Tensor, Tensor]:
        candidates = inputs["slots"]
        if self.sizes.hidden:
            candidates = candidates.cat(inputs["actor"][..., : self.sizes.hidden], dim=-1)
        encodings, mask = self.modules["candidates"](query, candidates)
        pooled = require_shape("a pool", self.modules["pool"](encodings, mask), query.shape[0], POOLED_WIDTH)
        return query.cat(pooled, dim=1), pooled[:, -1]


class NamedActorBlock(ContextBlock):
    """Reads the state and the last event of the one actor that the query names."""

    @classmethod
    @override
    def get_input_shapes(cls, sizes: DecoderSizes, state_size: int, *, trains_cells: bool) -> dict[str, Shape]:
        return {"slots": (sizes.slots, sizes.candidate_input_size), "actor": (sizes.slots, state_size)}

    @property
    @override
    def width(self) -> int:
        return self.base_width + self.sizes.hidden + self.sizes.candidate_input_size

    @override
    def select_states(self, inputs: GraphInputs) -> list[Tensor]:
        states = [inputs["actor"][:, 0, : self.sizes.hidden]] if self.sizes.hidden else []
        return [*states, inputs["slots"][:, 0]]


CONTEXT_BLOCKS: frozendict[str, type[ContextBlock]] = frozendict(
    {
        NeighborMessages.name: NeighborMessagesBlock,
        CandidateActors.name: CandidateActorsBlock,
        NamedActor.name: NamedActorBlock,
    }
)


def create_pool_module(pool: Any) -> PoolModule:
    """Instantiate `pool`. With two required parameters it is a module already, and with one it takes the width."""
    parameters = inspect.signature(pool).parameters.values()
    required_count = sum(parameter.default is parameter.empty for parameter in parameters)
    if required_count == 2:
        module: PoolModule = pool
    else:
        module = pool(POOLED_WIDTH) if required_count else pool()
    return module
