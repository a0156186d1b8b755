"""The decoder: everything between a query's inputs and states, and its outputs and loss."""

from tinygrad import Tensor

from tinymesh.fold.distributions.categorical import Categorical
from tinymesh.fold.distributions.negative_binomial import NegativeBinomial
from tinymesh.fold.distributions.quantiles import QuantileRegression
from tinymesh.fold.distributions.survival import CensoredDuration, CompetingRisks
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import EMBEDDING
from tinymesh.shell.compiler.tracing import Shape
from tinymesh.shell.nn.context_blocks import ContextBlock, GraphInputs
from tinymesh.shell.nn.durations import DurationFamily
from tinymesh.shell.nn.heads import Head
from tinymesh.shell.nn.output_layers import LogitLayer, LossTerms, OutputLayer, ResidualLayer
from tinymesh.shell.nn.pools import Pool
from tinymesh.shell.nn.sample_loss import SampleLoss
from tinymesh.shell.nn.shapes import DecoderSizes, require_shape
from tinymesh.shell.nn.survival_layers import CompetingRisksLayer, DurationLayer

NONCONSTANT_MASK = "varies"
"""The stored name of the mask that zeroes each query column that was constant in training."""

OUTPUT_LAYERS: frozendict[str, type[OutputLayer]] = frozendict(
    {
        QuantileRegression.name: ResidualLayer,
        NegativeBinomial.name: ResidualLayer,
        Categorical.name: LogitLayer,
        CensoredDuration.name: DurationLayer,
        CompetingRisks.name: CompetingRisksLayer,
    }
)


class Decoder:
    """A context block, a `head` and an output layer with any duration `family`, applied in that order."""

    def __init__(
        self,
        sizes: DecoderSizes,
        pool: Pool,
        head: Head,
        context_block: type[ContextBlock],
        output_layer: type[OutputLayer] = ResidualLayer,
        family: DurationFamily | None = None,
    ) -> None:
        self.sizes = sizes
        mask = Tensor.ones(max(sizes.context, 1)).is_param_(False)
        layer = output_layer(sizes, family)
        self._head_column_count = sizes.context - sizes.priors - layer.trailing_column_count
        block = context_block(sizes, self._head_column_count + sizes.embedding, pool)
        # A weight's stored name is its first attribute path, so these precede the objects that also hold them.
        vars(self).update({NONCONSTANT_MASK: mask, **layer.modules, **block.modules})
        self.head = head(block.width, layer.width)
        self.distribution = family
        self._nonconstant_mask = mask
        self._context_block = block
        self._output_layer = layer

    def __call__(self, inputs: GraphInputs) -> Tensor:
        """Return the distribution's parameters, `[batch, outputs]`, from the graph `inputs`."""
        return self._output_layer(*self._run_head(inputs), inputs)

    def compute_loss_terms(self, inputs: GraphInputs, loss: SampleLoss) -> LossTerms:
        """Return the terms of `loss` from the graph `inputs`."""
        return self._output_layer.compute_loss_terms(*self._run_head(inputs), inputs, loss)

    def _run_head(self, inputs: GraphInputs) -> tuple[Tensor, Tensor | float]:
        """Return the head's outputs, and the context block's estimate."""
        sizes = self.sizes
        columns = []
        if sizes.context:
            columns.append((inputs["context"] * self._nonconstant_mask)[:, : self._head_column_count])
        if sizes.embedding:
            columns.append(inputs[EMBEDDING][:, : sizes.embedding])
        query = Tensor.cat(*columns, *self._context_block.select_states(inputs), dim=1)
        head_input, estimate = self._context_block(query, inputs)
        return require_shape("a head", self.head(head_input), query.shape[0], self._output_layer.width), estimate


def get_decoder_input_shapes(
    sizes: DecoderSizes, context_block: type[ContextBlock], state_size: int, *, trains_cells: bool = False
) -> dict[str, Shape]:
    """Return one sample's shape in each non-empty graph input. Gathered rows keep their padding."""
    shapes = {
        "context": (sizes.context,),
        EMBEDDING: (round_up(sizes.embedding),),
        **context_block.get_input_shapes(sizes, state_size, trains_cells=trains_cells),
    }
    return {name: shape for name, shape in shapes.items() if all(shape)}
