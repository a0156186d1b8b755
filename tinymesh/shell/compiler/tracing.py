"""Tracing of tinygrad code to a `Graph` of its outputs or of its gradients."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from attrs import frozen
from tinygrad import Tensor, nn
from toolz import unique

from tinymesh.fold.common.array_ops import Float32Array, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.shell.compiler.ir import OUTPUT, UPSTREAM, Graph
from tinymesh.shell.compiler.ir_builder import OTHER_SAMPLE, ZERO
from tinymesh.shell.compiler.parameter_layout import WeightShapes
from tinymesh.shell.compiler.tinygrad_context import isolate_context, substitute_placeholders
from tinymesh.shell.compiler.uop_interpreter import UOpInterpreter, get_shape

type Shape = tuple[int, ...]
type BatchFunction = Callable[[Mapping[str, Tensor]], Tensor]
"""Maps named inputs to one result. The first axis of every tensor is the batch."""


def get_parameters(module: object) -> dict[str, Tensor]:
    """Return the nonempty float tensors of `module` by name. A shared tensor is listed under its first name."""
    distinct_items = unique(nn.state.get_state_dict(module).items(), key=lambda item: id(item[1]))
    return {name: tensor for name, tensor in distinct_items if tensor.is_floating_point() and tensor.numel()}


def get_shapes(tensors: Mapping[str, Tensor]) -> WeightShapes:
    """Return `(name, shape)` for each of `tensors`."""
    return tuple((name, get_shape(tensor.uop)) for name, tensor in tensors.items())


def initialize_weights(module: object, rng: np.random.Generator) -> dict[str, Float32Array]:
    """Evaluate the parameters of `module`, drawing from `rng` the random numbers that tinygrad has not realized."""
    with isolate_context():
        interpreter = UOpInterpreter(rng)
        parameters = get_parameters(module)
        return {name: interpreter.evaluate_tensor(tensor).astype(np.float32) for name, tensor in parameters.items()}


def create_leakage_error(description: str, reason: str) -> InputError:
    """Return the error for a function whose result for one sample depends on the rest of the batch."""
    return InputError(f"{description} {reason}, which would leak future data between queries")


class BatchTrace:
    """The state of one trace: placeholders for a batch of `batch_size`, of which `sample_index` is traced."""

    def __init__(self, description: str, batch_size: int, sample_index: int, weights: Mapping[str, Tensor]) -> None:
        self.description = description
        self.batch_size = batch_size
        self.sample_index = sample_index
        self.weights = weights
        self.inputs: dict[str, Tensor] = {}
        self.interpreter = UOpInterpreter()
        self.builder = self.interpreter.builder
        for name, tensor in weights.items():
            self.interpreter.bind_placeholder(tensor, self.builder.add_source("weight", name, get_shape(tensor.uop)))

    def add_input(self, name: str, shape: Shape, other_samples_id: int) -> Tensor:
        """Return a placeholder of shape `[batch_size, *shape]` whose untraced samples have `other_samples_id`."""
        ids = np.full((self.batch_size, *shape), other_samples_id)
        ids[self.sample_index] = self.builder.add_source("input", name, shape)
        self.inputs[name] = Tensor.empty(self.batch_size, *shape)
        self.interpreter.bind_placeholder(self.inputs[name], ids)
        return self.inputs[name]

    def call_function(self, function: BatchFunction) -> Tensor:
        """Return `function(inputs)`. Raise `InputError` if it realizes a placeholder."""
        placeholder_uops = [tensor.uop for tensor in (*self.inputs.values(), *self.weights.values())]
        result = function(dict(self.inputs))
        if any(uop.is_realized for uop in placeholder_uops):
            raise InputError(f"{self.description} reads a tensor, which has no value while it is traced: use `where`")
        return result

    def trace_sample(self, tensor: Tensor) -> Int64Array:
        """Return the ids of the traced sample's row of `tensor`."""
        return self._validate_independence(self.interpreter.trace_tensor(tensor)[self.sample_index, ...])

    def trace_weight_gradient(self, gradient: Tensor) -> Int64Array:
        """Return the flat ids of the traced sample's contribution to `gradient`."""
        return self._validate_independence(self.interpreter.trace_tensor(gradient.flatten()))

    def _validate_independence(self, ids: Int64Array) -> Int64Array:
        if (ids == OTHER_SAMPLE).any():
            raise create_leakage_error(self.description, "mixes samples, as BatchNorm or a mean over the batch does")
        return ids


@frozen(eq=False)
class Tracer:
    """Traces `function`, which reads `weights` and inputs with the per-sample `input_shapes`.

    `description` names the function in error messages.
    """

    description: str
    function: BatchFunction
    input_shapes: Mapping[str, Shape]
    weights: Mapping[str, Tensor]

    def trace_forward(self) -> Graph:
        """Trace the function in inference mode. The graph must not depend on the batch size or the sample index."""
        graph = self._trace_output(batch_size=3, sample_index=1)
        if graph != self._trace_output(batch_size=2, sample_index=0):
            raise create_leakage_error(self.description, "depends on the batch size or on the sample index")
        if graph.get_source_sizes("noise"):
            raise InputError(
                f"{self.description} draws random numbers outside training, so its forecasts would not be reproducible"
            )
        return graph

    def trace_gradient(self, input_names: Collection[str]) -> Graph:
        """Trace, in training mode, the gradients of the trainable weights and of the inputs in `input_names`."""
        with self._start_trace(batch_size=3, sample_index=1, training=True) as trace:
            result = trace.call_function(self.function)
            upstream = trace.add_input(UPSTREAM, trace.trace_sample(result).shape, ZERO)
            trainable = {name: tensor for name, tensor in trace.weights.items() if self.weights[name].is_param}
            inputs = [trace.inputs[name] for name in input_names]
            gradients = result.gradient(*inputs, *trainable.values(), gradient=upstream)
            weight_ids = map(trace.trace_weight_gradient, gradients[len(inputs) :])
            weight_gradients = dict(zip(trainable, weight_ids, strict=True))
            input_gradients = dict(zip(input_names, map(trace.trace_sample, gradients[: len(inputs)]), strict=True))
            return trace.builder.build_graph(input_gradients, weight_gradients)

    def _trace_output(self, batch_size: int, sample_index: int) -> Graph:
        with self._start_trace(batch_size, sample_index, training=False) as trace:
            return trace.builder.build_graph({OUTPUT: trace.trace_sample(trace.call_function(self.function))}, {})

    @contextmanager
    def _start_trace(self, batch_size: int, sample_index: int, *, training: bool) -> Iterator[BatchTrace]:
        with isolate_context(training=training), substitute_placeholders(self.weights) as weights:
            trace = BatchTrace(self.description, batch_size, sample_index, weights)
            for name, shape in self.input_shapes.items():
                trace.add_input(name, shape, OTHER_SAMPLE)
            yield trace
