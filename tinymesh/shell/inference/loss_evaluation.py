"""Evaluating the terms of a model's loss on labeled queries, with a forward kernel."""

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.distributions.link_function import LossInputs
from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.inference.batch_replay import MemoryStates
from tinymesh.shell.inference.executors import ForwardExecutor, SampleTables
from tinymesh.shell.runtime.device import DeviceArray


@frozen
class LossGraph:
    """A `graph` that outputs each of `term_names`. Its `context` is a sample's loss inputs, then its query columns."""

    graph: Graph
    term_names: tuple[str, ...]


class LossEvaluator:
    """`loss_graph` bound to the samples in `tables`, and to the weights and memories of `states`."""

    def __init__(
        self, loss_graph: LossGraph, states: MemoryStates, tables: SampleTables, loss_inputs: LossInputs
    ) -> None:
        device = states.replay.device
        sample_count, loss_width = loss_inputs.table.shape
        width = loss_graph.graph.get_source_sizes("input")["context"]
        context = DeviceArray.create_zeros(device, (tables.context.shape[0], round_up(width)), np.float32)
        context.host[:sample_count, :loss_width] = loss_inputs.table
        context.host[:, loss_width:width] = tables.context.host[:, : width - loss_width]
        context.copy_to_device()
        network = evolve(states.network, head=loss_graph.graph)
        self._term_names = loss_graph.term_names
        self._executor = ForwardExecutor(
            device, network, states.weights, evolve(tables, context=context), states.memories
        )

    def __call__(self) -> dict[str, FloatArray]:
        """Return each term's value for each sample."""
        return dict(zip(self._term_names, self._executor().T.astype(np.float64), strict=True))
