"""Training steps on synthetic samples: batch gather, forward pass, loss, backward pass and Adam."""

from functools import partial

import numpy as np

from benchmarks.peers import jax_peer, torch_peer
from benchmarks.peers.models import (
    QUANTILE_LEVELS,
    QUANTILE_WEIGHTS,
    ArraysByName,
    ModelFunction,
    TrainerVariant,
    apply_actor_model,
    apply_head_model,
)
from benchmarks.timing import Result, assert_close, compare_with_peers
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.features.candidates import PRESENT_COLUMN
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import Network
from tinymesh.shell.inference.executors import MemoryTables, SampleTables, TrainStep
from tinymesh.shell.kernels.scan_ops import DeviceTable, Scan, allocate_event_table, sort_sequences_by_length
from tinymesh.shell.nn.context_blocks import CandidateActorsBlock
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.runtime.device import DeviceArray, select_device
from tinymesh.shell.training.model_spec import ModelSpec, TracedModel

SAMPLE_COUNT = 2**19
COMPARED_SAMPLE_COUNT = 1024
EVENT_COUNT = 1_000_000
EMBEDDING_COUNT = 300
STEP_COUNT = 50
LEARNING_RATE = 0.001
SEQUENCE_LENGTHS = frozendict(node=160, actor=25)


def simulate_tables(spec: ModelSpec, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return random samples and events for `spec`. Events start at row 1, and a read of row 0 is empty."""
    sizes = spec.sizes
    read_lengths = [SEQUENCE_LENGTHS["node"], *[SEQUENCE_LENGTHS["actor"]] * sizes.slots]
    read_shape = SAMPLE_COUNT, len(read_lengths)
    state_rows = rng.integers(1, EVENT_COUNT + 1, read_shape) * (rng.random(read_shape) < 0.8)
    loss_inputs = np.column_stack([rng.uniform(0.2, 2, SAMPLE_COUNT), np.tile([1, 0, 1], (SAMPLE_COUNT, 1))])
    tables = {
        "context": rng.standard_normal((SAMPLE_COUNT, sizes.context), np.float32),
        "candidates": rng.standard_normal((SAMPLE_COUNT, sizes.slots, sizes.candidate_input_size), np.float32),
        "loss_inputs": loss_inputs.astype(np.float32),
        "node": rng.integers(EMBEDDING_COUNT, size=SAMPLE_COUNT),
        "state_rows": state_rows,
        "depths": ((state_rows - 1) % read_lengths + 1) * (state_rows > 0),
        "quantile_levels": np.array(QUANTILE_LEVELS, np.float32),
        "quantile_weights": np.array(QUANTILE_WEIGHTS, np.float32),
    }
    if sizes.slots:
        tables["candidates"][..., PRESENT_COLUMN] = state_rows[:, 1:] > 0
    for memory in spec.memories:
        tables[f"{memory}.inputs"] = rng.standard_normal((EVENT_COUNT + 1, spec.event_inputs), np.float32)
        tables[f"{memory}.node"] = rng.integers(EMBEDDING_COUNT, size=EVENT_COUNT + 1)
        tables[f"{memory}.category"] = rng.integers(EMBEDDING_COUNT, size=EVENT_COUNT + 1)
    return tables


def upload_columns(*columns: np.ndarray, dtype: type = np.float32) -> DeviceArray:
    """Return `columns` as one padded device table with a row for each sample."""
    rows = np.column_stack([column.reshape(SAMPLE_COUNT, column[0].size) for column in columns]).astype(dtype)
    return DeviceArray(select_device(), np.pad(rows, ((0, 0), (0, round_up(rows.shape[1]) - rows.shape[1]))))


def scan_memories(network: Network, weights: DeviceTable, tables: ArraysByName) -> MemoryTables:
    """Return the states and the event inputs of each of the memories of `network`."""
    memories = {}
    for memory, cell in network.memories:
        events = np.column_stack([tables[f"{memory}.{column}"][1:] for column in ("inputs", "node", "category")])
        event_table = allocate_event_table(EVENT_COUNT, cell.row_width)
        event_table[1:-1, : events.shape[1]] = events
        sequences = sort_sequences_by_length(np.arange(EVENT_COUNT) % SEQUENCE_LENGTHS[memory] == 0)
        scan = Scan(weights.device, cell, event_table, sequences)
        memories[memory] = scan(weights, network.get_weight_offset(memory), network.embedding_offset), scan.inputs
    return memories


def create_fused_trainer(
    model: TracedModel, weights: ArraysByName, tables: ArraysByName
) -> tuple[TrainerVariant, MemoryTables]:
    """Return the training step that `fit` runs, and the stored states that its BPTT windows start from."""
    network = model.network
    flat_weights = DeviceArray(select_device(), network.flatten_weights(weights))
    memories = scan_memories(network, flat_weights, tables)
    sample_tables = SampleTables(
        SAMPLE_COUNT,
        upload_columns(tables["context"]),
        upload_columns(tables["candidates"]),
        upload_columns(tables["context"][:, :0]),
        upload_columns(tables["node"], np.stack([tables["state_rows"], tables["depths"]], 2), dtype=np.int32),
    )
    trainable_mask = network.flatten_weights(
        {name: np.full_like(weight, name in model.trainable_names) for name, weight in weights.items()}
    )
    train_step = TrainStep(
        network, model.backward, flat_weights, trainable_mask, sample_tables, tables["loss_inputs"], memories
    )

    def run_steps(batches: np.ndarray) -> None:
        train_step.run_steps(batches, np.full(len(batches), LEARNING_RATE), 0)
        flat_weights.device.synchronize()

    def get_weights() -> ArraysByName:
        embedding_count = EMBEDDING_COUNT if network.embedding_size else 1
        return network.unflatten_weights(flat_weights.copy_to_host(), embedding_count)

    return TrainerVariant(run_steps, get_weights), memories


def compare_training_steps(
    name: str, spec: ModelSpec, peer_model: ModelFunction, batch_size: int, target: float
) -> Result:
    """Check that the same steps change every implementation's outputs equally, and then time them."""
    rng = np.random.default_rng(0)
    model = TracedModel(spec)
    initial_weights = model.initialize_weights(EMBEDDING_COUNT, 0, rng)
    trainable_weights = {
        weight_name: rng.uniform(-0.15, 0.15, weight.shape).astype(np.float32)
        for weight_name, weight in initial_weights.items()
        if weight_name in model.trainable_names
    }
    tables = simulate_tables(spec, rng)
    trainer, memories = create_fused_trainer(model, initial_weights | trainable_weights, tables)
    for memory, (states, _) in memories.items():
        tables[f"{memory}.states"] = states.copy_to_host()[:, : spec.sizes.hidden]
    sample_batches = partial(rng.integers, SAMPLE_COUNT, size=(STEP_COUNT, batch_size))
    compared_batches = sample_batches()
    initial_outputs = torch_peer.compute_model_outputs(peer_model, trainable_weights, tables, COMPARED_SAMPLE_COUNT)

    def compute_output_change(variant: TrainerVariant) -> np.ndarray:
        variant.run_steps(compared_batches)
        outputs = torch_peer.compute_model_outputs(peer_model, variant.get_weights(), tables, COMPARED_SAMPLE_COUNT)
        return outputs - initial_outputs

    def run_random_steps(variant: TrainerVariant) -> None:
        variant.run_steps(sample_batches())

    output_change = compute_output_change(trainer)
    peer_workloads = {}
    for peer in torch_peer, jax_peer:
        for label, variant in peer.create_trainer_variants(
            peer_model, trainable_weights, tables, LEARNING_RATE, batch_size
        ):
            assert_close(output_change, compute_output_change(variant), 1e-2)
            peer_workloads[label] = partial(run_random_steps, variant)
    workload = partial(run_random_steps, trainer)
    return compare_with_peers(name, workload, peer_workloads, target, operation_count=STEP_COUNT)


def compare_head_steps(input_size: int, hidden_size: int, target: float) -> Result:
    """Compare a head with one hidden layer, on batches of 4,096."""
    spec = ModelSpec(DecoderSizes(input_size), "huber", widths=(hidden_size,), activation="tanh")
    return compare_training_steps(f"Head step, {input_size} → {hidden_size} → 1", spec, apply_head_model, 4096, target)


def compare_actor_steps(target: float) -> Result:
    """Compare the `actor` arm at its default settings, with about as many inputs as a transit log has."""
    settings = Settings()
    training = settings.actor
    spec = ModelSpec(
        DecoderSizes(
            24,
            training.embedding,
            training.hidden,
            slots=settings.candidates,
            candidate_input_size=20,
            levels=QUANTILE_LEVELS,
        ),
        "pinball",
        exponential=True,
        widths=training.widths,
        activation=training.activation,
        memories=("node", "actor"),
        event_inputs=6,
        window=training.window,
        context_block=CandidateActorsBlock,
    )
    peer_model = partial(apply_actor_model, training.window)
    return compare_training_steps("`actor` training step", spec, peer_model, training.batch, target)
