"""Synthetic inputs and random weights for a `ModelSpec`, to run its fused kernels without a task."""

import functools

import attrs
import numpy as np

from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.tiles import CHUNK_SIZE
from tinymesh.shell.inference.executors import ForwardExecutor, SampleTables, TrainStep
from tinymesh.shell.kernels.scan_ops import Scan, allocate_event_table, sort_sequences_by_length
from tinymesh.shell.nn.context_blocks import CandidateActorsBlock
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.runtime.device import DeviceArray, select_device
from tinymesh.shell.runtime.persistent_launcher import PersistentLauncher
from tinymesh.shell.training.model_spec import ModelSpec, TracedModel

EVENT_COUNT = 24
NODE_COUNT = 4
SAMPLE_COUNT = 150
QUANTILE_LEVELS = (0.05, 0.3, 0.5, 0.9)
BUILTIN_SPECS = {
    "huber": ModelSpec(DecoderSizes(8), "huber", widths=(6,), activation="tanh"),
    "poisson": ModelSpec(
        DecoderSizes(0, hidden=3), "poisson", exponential=True, memories=("node",), event_inputs=2, window=3, timed=True
    ),
    "pinball": ModelSpec(
        DecoderSizes(5, embedding=3, hidden=3, slots=3, candidate_input_size=5, levels=QUANTILE_LEVELS),
        "pinball",
        exponential=True,
        widths=(7, 6),
        memories=("node", "actor"),
        event_inputs=2,
        window=3,
        context_block=CandidateActorsBlock,
    ),
}


class SyntheticProblem:
    """Each sequence has `spec.window` events, so truncated BPTT gives the exact gradient. State row 0 is empty."""

    def __init__(self, spec, sample_count=SAMPLE_COUNT, seed=0):
        rng = np.random.default_rng(seed)
        sizes = spec.sizes
        self.spec = spec
        self.sample_count = sample_count
        self.traced = TracedModel(spec)
        self.network = self.traced.network
        self.weights = {
            name: rng.uniform(-0.6, 0.6, weight.shape).astype(np.float32)
            for name, weight in self.traced.initialize_weights(NODE_COUNT, 0, rng).items()
        }
        self.event_features = rng.normal(size=(EVENT_COUNT, spec.event_inputs))
        self.context = rng.normal(size=(sample_count, sizes.context))
        self.state_rows = rng.integers(EVENT_COUNT + 1, size=(sample_count, 1 + sizes.slots))
        self.candidates = rng.normal(size=(sample_count, sizes.slots, sizes.candidate_input_size))
        self.candidates[:, :, :1] = self.state_rows[:, 1:, None] > 0
        self.nodes = rng.integers(NODE_COUNT, size=sample_count)
        self.loss_inputs = np.column_stack(
            [rng.uniform(0.2, 2, (sample_count, 2)), rng.uniform(0, 0.4, (sample_count, 2))]
        )
        self.embedding_indices = rng.integers(NODE_COUNT, size=(EVENT_COUNT, 2 if spec.cell_embedding else 0))

    def create_executors(self, device_name, **device_overrides):
        """Return a `TrainStep`, and a function that refreshes the states and returns the outputs for its weights."""
        device = attrs.evolve(select_device(device_name), **device_overrides)
        network = self.network
        tables = self._create_sample_tables(device)
        weights = DeviceArray(device, network.flatten_weights(self.weights))
        events = np.column_stack([self.event_features, self.embedding_indices])
        event_table = allocate_event_table(*events.shape)
        event_table[1:-1, : events.shape[1]] = events
        sequences = sort_sequences_by_length(np.arange(EVENT_COUNT) % self.spec.window == 0)
        scans = {name: Scan(device, cell, event_table, sequences) for name, cell in network.memories}
        memories = {name: (scan.states, scan.inputs) for name, scan in scans.items()}

        def compute_outputs():
            for name, scan in scans.items():
                scan(weights, network.get_weight_offset(name), network.embedding_offset)
            return ForwardExecutor(device, network, weights, tables, memories)()

        trainable_mask = network.flatten_weights(
            {name: np.full_like(weight, name in self.traced.trainable_names) for name, weight in self.weights.items()}
        )
        train_step = TrainStep(
            network, self.traced.backward, weights, trainable_mask, tables, self.loss_inputs, memories, compute_outputs
        )
        return train_step, compute_outputs

    def run_kernels(self, device_name, batch=None, **device_overrides):
        """Return the outputs, and by weight name the gradient of the loss summed over the samples in `batch`."""
        train_step, compute_outputs = self.create_executors(device_name, **device_overrides)
        outputs = compute_outputs()
        batch = np.arange(self.sample_count) if batch is None else batch
        launches, shards = train_step.prepare_gradient_launches(batch[None])
        PersistentLauncher([launches], 10**9).run_steps(range(1))
        return outputs, self.network.unflatten_weights(shards.copy_to_host().sum(0), NODE_COUNT)

    def _create_sample_tables(self, device):
        def create_table(values, dtype=np.float32):
            rows = values.reshape(self.sample_count, values[0].size)
            padding = (0, -self.sample_count % CHUNK_SIZE), (0, round_up(rows.shape[1]) - rows.shape[1])
            return DeviceArray(device, np.pad(rows, padding).astype(dtype))

        depths = np.where(self.state_rows > 0, (self.state_rows - 1) % self.spec.window + 1, 0)
        reads = np.stack([self.state_rows, depths], 2).reshape(self.sample_count, -1)
        state_indices = create_table(np.column_stack([self.nodes, reads]), np.int32)
        features = map(create_table, (self.context, self.candidates, self.context[:, :0]))
        return SampleTables(self.sample_count, *features, state_indices)


@functools.cache
def get_builtin_problem(name):
    """Return the shared problem for `BUILTIN_SPECS[name]`, which callers must not modify."""
    return SyntheticProblem(BUILTIN_SPECS[name])
