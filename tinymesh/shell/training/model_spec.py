"""From an arm's parts, which are plain tinygrad, to the graphs from which its kernels are generated."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from attrs import frozen
from tinygrad import Tensor

from tinymesh.fold.common.array_ops import Float32Array
from tinymesh.fold.common.errors import InputError, TinymeshError
from tinymesh.fold.distributions.distribution import LossName
from tinymesh.fold.distributions.survival import SURVIVAL_POINT_COUNT
from tinymesh.shell.compiler.cell_tracing import CellModule, TracedCell
from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import EMBEDDING, GradientGraphs, Network
from tinymesh.shell.compiler.tinygrad_context import isolate_context
from tinymesh.shell.compiler.tracing import Tracer, get_parameters, get_shapes, initialize_weights
from tinymesh.shell.inference.loss_evaluation import LossGraph
from tinymesh.shell.nn.cells import GRU, Cell, TimeEncodedCell
from tinymesh.shell.nn.context_blocks import ContextBlock, GraphInputs
from tinymesh.shell.nn.decoder import Decoder, get_decoder_input_shapes
from tinymesh.shell.nn.durations import DurationFamily
from tinymesh.shell.nn.heads import MLP, Head
from tinymesh.shell.nn.losses import Loss
from tinymesh.shell.nn.output_layers import LossTerms, OutputLayer, ResidualLayer
from tinymesh.shell.nn.pools import Pool, SoftmaxPool
from tinymesh.shell.nn.sample_loss import SampleLoss
from tinymesh.shell.nn.shapes import DecoderSizes

LOSS_INPUTS = "guide"
"""The graph input that holds a row of `LossInputs.table`."""


@frozen
class ModelSpec:
    """All that determines a model's graphs. A part that is None is the built-in one.

    Attributes:
        exponential: As in the loss's `LossInputs`, whose table has `loss_width` columns.
        widths: The built-in head's hidden layers, each followed by `activation`.
        memories: The names of the memories. Each has a cell with `event_inputs` inputs.
        window: The number of events through which a state's gradient flows.
        timed: Whether each cell is wrapped in a `TimeEncodedCell`.
        frozen: Whether the cells' weights are constant.
    """

    sizes: DecoderSizes
    loss: LossName | Loss
    exponential: bool = False
    loss_width: int = 4
    widths: tuple[int, ...] = ()
    activation: str = "relu"
    memories: tuple[str, ...] = ()
    event_inputs: int = 0
    window: int = 1
    timed: bool = False
    frozen: bool = False
    cell: Cell | None = None
    pool: Pool | None = None
    head: Head | None = None
    family: DurationFamily | None = None
    context_block: type[ContextBlock] = ContextBlock
    output_layer: type[OutputLayer] = ResidualLayer

    @property
    def cell_embedding(self) -> int:
        """The size of the embeddings that cells receive. A frozen cell receives none, since embeddings are trained."""
        return 0 if self.frozen else self.sizes.embedding

    @property
    def loss_name(self) -> LossName | None:
        """The name of the built-in loss, or None for a custom one."""
        return self.loss if isinstance(self.loss, str) else None

    @property
    def has_custom_parts(self) -> bool:
        """Whether the user supplied any part."""
        return bool(self.cell or self.pool or self.head or self.family) or self.loss_name is None


class TracedModel:
    """The `network` and the `backward` graphs of `spec`, with the names of the weights that they train."""

    def __init__(self, spec: ModelSpec, seed: int = 0) -> None:
        self.spec = spec
        with isolate_context(seed), translate_trace_errors():
            self._cell_modules = {name: create_cell_module(spec) for name in spec.memories}
            self._decoder = create_decoder(spec)
            cells = {
                name: TracedCell(module, spec.event_inputs, spec.sizes.hidden, spec.cell_embedding)
                for name, module in self._cell_modules.items()
            }
            self._state_size = state_size = max(
                (round_up(cell.cell_graph.state_size) for cell in cells.values()), default=0
            )
            self.network = self._trace_network(cells, state_size)
            self.backward = self._trace_backward({} if spec.frozen else cells, state_size)
        cell_weights = {f"{name}.{weight}" for name, step in self.backward.steps for weight in step.gradients}
        self.trainable_names = {*self.backward.head.gradients, EMBEDDING, *cell_weights}

    @functools.cached_property
    def loss_graph(self) -> LossGraph:
        """The forward graph of the loss terms."""
        spec = self.spec
        term_names: dict[str, None] = {}

        def stack_terms(inputs: GraphInputs) -> Tensor:
            columns = inputs["context"]
            query_inputs = {**inputs, "context": columns[:, spec.loss_width :]}
            terms = self._compute_loss_terms(query_inputs, columns[:, : spec.loss_width])
            term_names.update(dict.fromkeys(terms))
            return Tensor.cat(*terms.values(), dim=1)

        shapes = get_decoder_input_shapes(spec.sizes, spec.context_block, self._state_size)
        shapes["context"] = (spec.loss_width + spec.sizes.context,)
        with translate_trace_errors():
            graph = Tracer("the loss", stack_terms, shapes, get_parameters(self._decoder)).trace_forward()
        return LossGraph(graph, tuple(term_names))

    @functools.cached_property
    def survival_graph(self) -> Graph | None:
        """The graph of the family's log survival at two points, whose `context` is those and then its parameters."""
        if (family := self._decoder.distribution) is None:
            return None

        def compute_log_survival(inputs: GraphInputs) -> Tensor:
            points, parameters = inputs["context"].split([SURVIVAL_POINT_COUNT, family.parameter_count], dim=1)
            return family.log_survival(parameters, points)

        shapes = {"context": (SURVIVAL_POINT_COUNT + family.parameter_count,)}
        return Tracer("the distribution", compute_log_survival, shapes, get_parameters(self._decoder)).trace_forward()

    def initialize_weights(
        self, embedding_count: int, embedding_std: float, rng: np.random.Generator
    ) -> dict[str, Float32Array]:
        """Draw weights with the parts' initializers and `rng`. Embedding row 0, for unknown ids, starts at zero."""
        weights = initialize_weights(self._cell_modules, rng) | initialize_weights(self._decoder, rng)
        embeddings = rng.normal(0, embedding_std, (embedding_count, self.spec.sizes.embedding)).astype(np.float32)
        embeddings[0] = 0
        return weights | {EMBEDDING: embeddings} if embeddings.size else weights

    def _trace_network(self, cells: dict[str, TracedCell], state_size: int) -> Network:
        """Trace the decoder's forward pass, for the states of `cells` padded to `state_size`."""
        weights = get_parameters(self._decoder)
        shapes = get_decoder_input_shapes(self.spec.sizes, self.spec.context_block, state_size)
        graph = Tracer("the head or pool", self._decoder, shapes, weights).trace_forward()
        memories = tuple((name, cell.cell_graph) for name, cell in cells.items())
        return Network(graph, get_shapes(weights), memories, self.spec.sizes.embedding)

    def _trace_backward(self, trained_cells: dict[str, TracedCell], state_size: int) -> GradientGraphs:
        """Trace the gradient of the loss, and of one step of each of `trained_cells`."""
        spec = self.spec
        embedding_inputs = [EMBEDDING] if spec.sizes.embedding else []
        shapes = get_decoder_input_shapes(spec.sizes, spec.context_block, state_size, trains_cells=bool(trained_cells))
        tracer = Tracer(
            "the head, pool or loss",
            self._compute_loss,
            shapes | {LOSS_INPUTS: (spec.loss_width,)},
            get_parameters(self._decoder),
        )
        loss_gradient = tracer.trace_gradient([*trained_cells, *embedding_inputs])
        steps = tuple((name, cell.trace_gradient(["state", *embedding_inputs])) for name, cell in trained_cells.items())
        return GradientGraphs(loss_gradient, steps, spec.window)

    def _compute_loss(self, inputs: GraphInputs) -> Tensor:
        """Return each sample's loss, `[batch, 1]`, from the graph `inputs`."""
        terms = self._compute_loss_terms(inputs, inputs[LOSS_INPUTS])
        return terms["loss"] + terms["penalty"] if "penalty" in terms else terms["loss"]

    def _compute_loss_terms(self, inputs: GraphInputs, loss_table: Tensor) -> LossTerms:
        """Return the loss terms for the graph `inputs` and each sample's row of `loss_table`."""
        spec = self.spec
        loss = SampleLoss(spec.loss, spec.sizes.levels, loss_table, spec.exponential)
        return self._decoder.compute_loss_terms(inputs, loss)


trace_built_in_model = functools.lru_cache(64)(TracedModel)


def trace_model(spec: ModelSpec, seed: int) -> TracedModel:
    """Trace `spec`. Built-in parts are cached; custom ones are traced each time, since they may read any state."""
    return TracedModel(spec, seed) if spec.has_custom_parts else trace_built_in_model(spec)


def create_cell_module(spec: ModelSpec) -> CellModule:
    """Instantiate the cell of one memory of `spec`."""
    validate_factory("cell", spec.cell, "(inputs, hidden)")
    cell: Cell = spec.cell or GRU
    input_size = spec.event_inputs + spec.cell_embedding
    return TimeEncodedCell(cell, input_size, spec.sizes.hidden) if spec.timed else cell(input_size, spec.sizes.hidden)


def create_decoder(spec: ModelSpec) -> Decoder:
    """Instantiate the decoder of `spec`."""
    validate_factory("head", spec.head, "(inputs, outputs)")
    head = spec.head or partial(MLP, widths=spec.widths, activation=spec.activation)
    family = spec.output_layer.resolve_family(spec.family)
    return Decoder(spec.sizes, spec.pool or SoftmaxPool, head, spec.context_block, spec.output_layer, family)


def validate_factory(part_name: str, factory: Callable[..., object] | None, signature: str) -> None:
    """Raise `InputError` if `factory` is a module with weights, instead of a class or function that creates one."""
    if factory is not None and not isinstance(factory, type) and get_parameters(factory):
        raise InputError(
            f"{part_name} must make a {part_name} from {signature}, as a class does, "
            f"got an instance of {type(factory).__name__}"
        )


@contextmanager
def translate_trace_errors() -> Iterator[None]:
    """Re-raise an exception from a custom part as `InputError`, with the original as its cause."""
    try:
        yield
    except TinymeshError:
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"the model cannot be traced: {type(error).__name__}: {first_line}") from error
