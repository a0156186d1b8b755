"""Launch the packed scan kernels, for both `GruMemory` and `MemoryLayer`."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.parameter_layout import CellGraph
from tinymesh.shell.kernels.scan import emit_scan_backward, emit_scan_forward
from tinymesh.shell.kernels.scan_ops import DeviceTable, choose_geometry
from tinymesh.shell.kernels.sequence_layouts import PackedLayout
from tinymesh.shell.runtime.device import DeviceArray
from tinymesh.shell.runtime.launcher import Launcher


@frozen(eq=False)
class PackedReplay:
    """A `cell` bound to `inputs` with shape `[events, inputs]`, flat `weights`, and the `PackedIndices` in `layout`.

    `states` has `events + 2` rows, of which row 0 must be zeros.
    """

    cell: CellGraph
    states: DeviceTable
    inputs: DeviceTable
    weights: DeviceTable
    layout: Sequence[DeviceArray[np.int32]]

    @property
    def sequence_count(self) -> int:
        """The number of sequences in `layout`."""
        return self.layout[0].shape[0] // 2

    def compute_states(self) -> None:
        """Write the state after every event to `states`."""
        device = self.states.device
        event_count = self.inputs.shape[0]
        geometry = choose_geometry(device, self.cell.step, self.sequence_count, training=False)
        tile_count = geometry.count_tiles(self.sequence_count)
        Launcher(device, emit_scan_forward, self.cell, PackedLayout, geometry, job_count=tile_count)(
            (self.states, self.inputs, self.weights, *self.layout),
            (tile_count, event_count + 1, 0, 0),
            event_count * self.cell.step.flop_count,
        )

    def compute_gradients(
        self, gradient_graph: Graph, state_gradient: DeviceTable, input_gradient: DeviceTable, shards: DeviceTable
    ) -> None:
        """Backpropagate `state_gradient`: write `input_gradient`, and add the weights' gradient to `shards`."""
        device = self.states.device
        geometry = choose_geometry(device, gradient_graph, self.sequence_count, training=True)
        Launcher(device, emit_scan_backward, self.cell, gradient_graph, geometry, job_count=shards.shape[0])(
            (shards, input_gradient, state_gradient, self.states, self.inputs, self.weights, *self.layout),
            (geometry.count_tiles(self.sequence_count), *shards.shape),
            self.inputs.shape[0] * gradient_graph.flop_count,
        )
