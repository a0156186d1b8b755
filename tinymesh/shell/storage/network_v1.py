"""The network of format 1, which stored layer sizes and a flat weight buffer in place of traced graphs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, override

import numpy as np
from tinygrad import Tensor

from tinymesh.fold.common.array_ops import BoolArray, Float32Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.shell.compiler.cell_tracing import TracedCell
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import EMBEDDING, CellGraph, Network
from tinymesh.shell.compiler.tinygrad_context import isolate_context
from tinymesh.shell.compiler.tracing import Tracer, get_parameters, get_shapes
from tinymesh.shell.nn.cells import GRU, TimeEncodedCell
from tinymesh.shell.nn.context_blocks import CONTEXT_BLOCKS
from tinymesh.shell.nn.decoder import get_decoder_input_shapes
from tinymesh.shell.nn.heads import Head, ZeroInitLinear
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.storage.codecs import COUNT, Tensors, declare_array, declare_choice, declare_tuple
from tinymesh.shell.storage.requirements import require_equal
from tinymesh.shell.training.model_spec import translate_trace_errors

type Document = dict[str, Any]
type Weights = dict[str, Float32Array]
type SegmentSizes = tuple[int, ...]

LAYER_ALIGNMENT = 16
ACTIVATION = declare_choice(["tanh", "relu"])
WEIGHT_BUFFER = declare_array(np.float32, 1)
SEGMENT_SIZES = declare_tuple(COUNT)


class WeightReader:
    """Reads consecutive layers from a flat buffer.

    A layer is an `[inputs + 1, outputs]` matrix whose last row is the bias. Each axis consists of segments that are
    padded to a multiple of four.
    """

    def __init__(self, buffer: Float32Array) -> None:
        self._remaining = buffer

    def read_layer(self, input_sizes: SegmentSizes, output_sizes: SegmentSizes) -> tuple[Float32Array, Float32Array]:
        """Return the next layer's `[outputs, inputs]` weight and its bias, without padding."""
        row_count = count_padded_size(input_sizes) + 1
        column_count = count_padded_size(output_sizes)
        size = row_count * column_count
        if not 0 < size <= len(self._remaining):
            raise InputError(f"a layer must have from 1 to the remaining {len(self._remaining)} weights, got {size}")
        padded_matrix = self._remaining[:size].reshape(row_count, column_count)
        matrix = padded_matrix[np.append(mark_unpadded(input_sizes), True)][:, mark_unpadded(output_sizes)]
        self._remaining = self._remaining[round_up(size, LAYER_ALIGNMENT) :]
        return matrix[:-1].T.copy(), matrix[-1].copy()

    def read_embeddings(self, row_count: int, width: int) -> Float32Array:
        """Return the `[row_count, width]` embedding table, which follows the last layer."""
        return self._remaining[: row_count * round_up(width)].reshape(row_count, round_up(width))[:, :width].copy()


def count_padded_size(segment_sizes: SegmentSizes) -> int:
    """Return the length of an axis, including padding."""
    return sum(map(round_up, SEGMENT_SIZES.decode(list(segment_sizes), {})))


def mark_unpadded(segment_sizes: SegmentSizes) -> BoolArray:
    """Return the mask of the indices of an axis that are not padding."""
    return np.concatenate([np.arange(round_up(size)) < size for size in segment_sizes])


def read_gru(reader: WeightReader, document: Document) -> tuple[CellGraph, Weights]:
    """Read the next GRU, with its time encoding if it has one."""
    input_size = document["inputs"]
    hidden_size = document["hidden"]
    encoding_size = document["waves"]
    gate_sizes = (hidden_size,) * 3
    prefix = "cell." if encoding_size else ""
    weights = {}
    for suffix, input_sizes in {"ih": (input_size, encoding_size), "hh": (hidden_size,)}.items():
        layer = reader.read_layer(input_sizes, gate_sizes)
        weights[f"{prefix}weight_{suffix}"], weights[f"{prefix}bias_{suffix}"] = layer
    if encoding_size:
        weights["waves.weight"], weights["waves.bias"] = reader.read_layer((1,), (encoding_size,))
    with isolate_context():
        cell = TimeEncodedCell(GRU, input_size, hidden_size) if encoding_size else GRU(input_size, hidden_size)
        return TracedCell(cell, input_size, hidden_size).cell_graph, weights


def read_cells(document: Document, tensors: Tensors, reader: WeightReader) -> dict[str, tuple[CellGraph, Weights]]:
    """Return each memory's cell and weights. A pretrained `encoder` has a separate buffer."""
    if encoder := document["encoder"]:
        return {"node": read_gru(WeightReader(WEIGHT_BUFFER.decode(encoder["weights"], tensors)), encoder["cell"])}
    layout = document["network"]
    return {name: read_gru(reader, layout[name]) for name in ("node", "actor") if layout[name]}


def migrate_network(
    document: Document, tensors: Tensors, spec: FeatureSpec, head: Head | None
) -> tuple[Network, Weights, int]:
    """Return the traced network of a format 1 model, its named weights and its decoder's parameter count."""
    layout = document["network"]
    reader = WeightReader(WEIGHT_BUFFER.decode(document["weights"], tensors))
    weights = {"varies": tensors[document["varies"]].astype(np.float32)}
    cells = {}
    for name, (cell, cell_weights) in read_cells(document, tensors, reader).items():
        cells[name] = cell
        weights |= {f"{name}.{key}": weight for key, weight in cell_weights.items()}

    require_equal("the number of query features", layout["context"][0], len(spec.column_names["queries"]))
    require_equal("the number of candidates", layout["slots"], spec.candidate_count)
    require_equal("the number of candidate features", layout["slot_inputs"], len(spec.column_names["candidates"]))
    head_weights = {name: tensors[tensor_name] for name, tensor_name in document["own_head"].items()}
    hidden_size = next((cell.hidden_size for cell in cells.values()), 0)
    embedding_size = 0 if head_weights else layout["embedding"]
    sizes = DecoderSizes(
        layout["context"][0],
        embedding_size,
        hidden_size,
        slots=layout["slots"],
        candidate_input_size=layout["slot_inputs"],
    )

    with isolate_context(), translate_trace_errors():
        decoder = (
            CustomHeadDecoder(sizes, layout, head, head_weights) if head_weights else MlpDecoder(sizes, layout, reader)
        )
        parameters = get_parameters(decoder)
        input_shapes = get_decoder_input_shapes(sizes, CONTEXT_BLOCKS[spec.context_reader.name], round_up(hidden_size))
        graph = Tracer("the head", decoder, input_shapes, parameters).trace_forward()
    weights |= decoder.weights
    if embedding_size:
        weights[EMBEDDING] = reader.read_embeddings(spec.embedding_count, embedding_size)
    network = Network(graph, get_shapes(parameters), tuple(cells.items()), embedding_size)
    return network, weights, sum(weight.size for weight in decoder.weights.values())


class DecoderV1(ABC):
    """The input and output stages of a format 1 decoder.

    `weights` holds the values of a subclass's tensors. Attribute paths of tensors are weight names, so they are fixed.
    """

    def __init__(self, sizes: DecoderSizes, layout: Document) -> None:
        self.sizes = sizes
        self.has_quantiles = layout["objective"] == "quantiles"
        self.output_size = 3 if self.has_quantiles else 1
        self.varies = Tensor.empty(sizes.context)
        self.weights: Weights = {}

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return `[batch, output_size]`: the residual, or its three quantiles."""
        candidates = inputs.get("slots")
        if "actor" in inputs:
            candidates = inputs["slots"].cat(inputs["actor"][..., : self.sizes.hidden], dim=-1)
        outputs = self.compute_outputs(self._concatenate_query_inputs(inputs), candidates)
        if not self.has_quantiles:
            return outputs
        lower_width, upper_width = (outputs[:, index].clip(-8, 8).exp() * 0.3 for index in (1, 2))
        return Tensor.stack(outputs[:, 0] - lower_width, outputs[:, 0], outputs[:, 0] + upper_width, dim=1)

    def _concatenate_query_inputs(self, inputs: Mapping[str, Tensor]) -> Tensor:
        sizes = self.sizes
        states = [inputs["node"][:, 0, : sizes.hidden]] if sizes.hidden else []
        embeddings = [inputs[EMBEDDING][:, : sizes.embedding]] if sizes.embedding else []
        if "messages" in inputs:
            segments = [*states, inputs["messages"][:, : sizes.hidden], *embeddings]
        else:
            segments = [*embeddings, *states]
        return Tensor.cat(inputs["context"] * self.varies, *segments, dim=1)

    @abstractmethod
    def compute_outputs(self, query: Tensor, candidates: Tensor | None) -> Tensor:
        """Return `[batch, output_size]`: the residual, and for quantiles two log widths."""


class MlpDecoder(DecoderV1):
    """An MLP after softmax pooling of the candidates, with an extra null candidate whose score is zero."""

    def __init__(self, sizes: DecoderSizes, layout: Document, reader: WeightReader) -> None:
        super().__init__(sizes, layout)
        self.activation = ACTIVATION.decode(layout["activation"], {})
        self.layers: dict[str, ZeroInitLinear] = {}
        for name, (input_sizes, output_size) in self._list_layer_sizes(layout).items():
            layer = reader.read_layer(input_sizes, (output_size,))
            self.weights[f"layers.{name}.weight"], self.weights[f"layers.{name}.bias"] = layer
            self.layers[name] = ZeroInitLinear(sum(input_sizes), output_size)

    def _list_layer_sizes(self, layout: Document) -> dict[str, tuple[SegmentSizes, int]]:
        """Return each layer's input segments and output size, in the order of the buffer."""
        sizes = self.sizes
        input_sizes = (*layout["context"], sizes.embedding, sizes.hidden if layout["node"] else 0)
        layer_sizes: dict[str, tuple[SegmentSizes, int]] = {}
        if sizes.slots:
            width = layout["slot_width"]
            layer_sizes["asked"] = input_sizes, width
            layer_sizes["slot0"] = (sizes.candidate_input_size, sizes.hidden), width
            layer_sizes["slot1"] = (width,), width
            layer_sizes["vote"] = (width,), 2
            input_sizes = (*input_sizes, width, 2)
        mlp_sizes = [input_sizes, *((width,) for width in layout["widths"]), (self.output_size,)]
        for index, (layer_inputs, (output_size,)) in enumerate(pairwise(mlp_sizes)):
            layer_sizes[f"head{index}"] = layer_inputs, output_size
        return layer_sizes

    @override
    def compute_outputs(self, query: Tensor, candidates: Tensor | None) -> Tensor:
        if candidates is None:
            return self._apply_mlp(query)
        query_projection = self.layers["asked"](query).unsqueeze(1)
        hidden = self._apply_activation(self.layers["slot0"](candidates) + query_projection)
        hidden = self._apply_activation(self.layers["slot1"](hidden))
        score, residual = self.layers["vote"](hidden).chunk(2, -1)
        odds = score.clip(-30, 30).exp() * candidates[..., :1]
        null_probability = 1 / (1 + odds.sum(1))
        estimate = (odds * (candidates[..., 1:2] + residual)).sum(1) * null_probability
        pooled = (odds * hidden).sum(1) * null_probability
        outputs = self._apply_mlp(query.cat(pooled, estimate, null_probability, dim=1))
        return outputs + estimate.pad((0, outputs.shape[1] - 1))

    def _apply_mlp(self, inputs: Tensor) -> Tensor:
        *hidden_layers, output_layer = (layer for name, layer in self.layers.items() if name.startswith("head"))
        for layer in hidden_layers:
            inputs = self._apply_activation(layer(inputs))
        return output_layer(inputs)

    def _apply_activation(self, inputs: Tensor) -> Tensor:
        return inputs.tanh() if self.activation == "tanh" else inputs.relu()


class CustomHeadDecoder(DecoderV1):
    """A custom head on the concatenation of all inputs."""

    def __init__(self, sizes: DecoderSizes, layout: Document, head: Head | None, stored_weights: Weights) -> None:
        super().__init__(sizes, layout)
        if head is None:
            raise InputError(
                "this format 1 model has a custom head: pass the same `head` to load it, and save it again"
            )
        message_size = 0 if sizes.slots else sizes.hidden
        candidate_size = sizes.slots * (sizes.candidate_input_size + sizes.hidden)
        self.head = head(sizes.context + sizes.hidden + message_size + candidate_size, self.output_size)
        shapes = dict(get_shapes(get_parameters(self.head)))
        stored_shapes = {
            name: weight.shape for name, weight in stored_weights.items() if name in shapes or weight.dtype.kind == "f"
        }
        if not shapes or shapes != stored_shapes:
            raise InputError(f"head must have the stored weight shapes {stored_shapes}, got {shapes}")
        self.weights = {f"head.{name}": stored_weights[name].astype(np.float32) for name in shapes}

    @override
    def compute_outputs(self, query: Tensor, candidates: Tensor | None) -> Tensor:
        return self.head(query if candidates is None else query.cat(candidates.flatten(1), dim=1))
