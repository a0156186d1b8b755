"""The fused kernels of small random models, compared with the same modules run by tinygrad."""

import os
import random

import numpy as np
import pytest
from tinygrad import Tensor, nn
from tinygrad.helpers import Context

from tests.shell.problems import EVENT_COUNT, NODE_COUNT, SyntheticProblem
from tinymesh.shell.compiler.tinygrad_context import isolate_context
from tinymesh.shell.compiler.tracing import get_parameters
from tinymesh.shell.nn.context_blocks import CandidateActorsBlock
from tinymesh.shell.nn.decoder import Decoder
from tinymesh.shell.nn.sample_loss import SampleLoss
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.training.model_spec import ModelSpec

MODEL_COUNT = int(os.environ.get("TINYMESH_TEST_MODELS", "4"))
ACTIVATIONS = [
    *("relu", "tanh", "sigmoid", "gelu", "silu", "softplus", "elu", "leaky_relu", "mish", "hardswish", "softsign"),
    *("sin", "abs", "square", "erf", "selu", "relu6", "logsigmoid", "asinh", "cos"),
]
TRANSFORMS = [
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(-1),
    lambda x: x - x.max(-1, keepdim=True) * x.mean(-1, keepdim=True),
    lambda x: x[..., 1:].cat(x[..., :1] * 2, dim=-1),
    lambda x: x.flip(-1) * x,
    lambda x: (x > 0.1).where(x, x * x[..., -1:]),
    lambda x: x.cumsum(-1) / 3,
    lambda x: (x.square() + 0.5) ** 0.7 + (x.square() + 1).log() + (x.square() + 1) ** -1.5,
    lambda x: x.maximum(x.min(-1, keepdim=True) + 0.3).clip(-1, 1),
    lambda x: x / (x.square().sum(-1, keepdim=True) + 0.1).sqrt(),
    lambda x: x * Tensor.arange(x.shape[-1]) / 4 + ((x < 0) & (x > -0.5)).where(x.floor(), 0),
    lambda x: (x.unsqueeze(-1) * x.unsqueeze(-2)).tanh().sum(-1) * (x / 4 + 1).prod(-1, keepdim=True) / 3,
]
LOSSES = [
    lambda outputs, labels: (outputs - labels.unsqueeze(1)).square().mean(1),
    lambda outputs, labels: (outputs[:, 0] - labels).cosh().log() + outputs.abs().max(1),
    lambda outputs, labels: (outputs[:, -1] - labels).abs() / labels + labels.log() * outputs[:, 0].softplus(),
]


class RandomBlock:
    """A linear layer and further operations. Consecutive `(seed, block_index)` values cycle through all of them."""

    def __init__(self, input_size, output_size, seed, block_index):
        variant = seed * 5 + block_index
        self.layer = nn.Linear(input_size, output_size, bias=random.Random(f"{seed} {block_index}").random() < 0.6)
        self.norm = nn.LayerNorm(output_size) if output_size > 2 and variant % 3 == 0 else None
        self.scale = Tensor.ones(output_size) if variant % 4 == 1 else None
        self.tied_weight = Tensor.ones(output_size, output_size) if variant % 5 == 2 else None
        self.functions = [getattr(Tensor, ACTIVATIONS[variant % len(ACTIVATIONS)])]
        if output_size > 1:
            self.functions.append(TRANSFORMS[variant % len(TRANSFORMS)])

    def __call__(self, x):
        x = self.layer(x)
        if self.norm is not None:
            x = self.norm(x)
        if self.scale is not None:
            x = x * self.scale.softmax() + self.scale.exp()
        if (weight := self.tied_weight) is not None:
            x = (x @ weight).tanh() @ weight.T + x @ (weight * weight.mean())
        return x.sequential(self.functions)


class RandomCell:
    """A gated cell, whose state is a pair of tensors if `seed` is odd."""

    def __init__(self, seed, input_size, hidden_size):
        self.has_tuple_state = bool(seed % 2)
        self.block = RandomBlock(input_size + hidden_size, hidden_size + 1, seed, 0)
        self.gates = nn.Linear(hidden_size + 1, 2 * hidden_size)

    def __call__(self, x, state):
        hidden, cell_state = state if self.has_tuple_state else (state, state)
        gate, candidate = self.gates(self.block(x.cat(hidden, dim=1))).chunk(2, 1)
        cell_state = cell_state.lerp(candidate.tanh(), gate.sigmoid())
        return (cell_state.tanh() * gate, cell_state) if self.has_tuple_state else cell_state


def create_pool_class(seed):
    """Return a pool that uses self-attention, a masked maximum or a masked mean, depending on `seed`."""

    class RandomPool:
        def __init__(self, width):
            self.score = RandomBlock(width, 3, seed, 1)
            self.gate = RandomBlock(width, 1, seed, 2)

        def __call__(self, slots, mask):
            if seed % 3 == 0:
                keys = self.score(slots)
                attention = mask.unsqueeze(1).where(keys @ keys.transpose(1, 2), -1e9).softmax(-1)
                return (attention @ slots)[:, 0] * self.gate(slots).mean(1)
            values = slots * self.gate(slots) + self.score(slots)[..., :1]
            mask = mask.unsqueeze(-1)
            return mask.where(values, -float("inf")).max(1) if seed % 3 == 1 else (values * mask).sum(1) / mask.sum(1)

    return RandomPool


class RandomHead:
    def __init__(self, seed, input_size, output_size):
        width = 5 + seed % 7
        self.blocks = [
            RandomBlock(input_size, width, seed, 3),
            RandomBlock(width, 3, seed, 4),
            nn.Linear(3, output_size),
        ]

    def __call__(self, x):
        return x.sequential(self.blocks)


def create_random_spec(seed):
    rng = random.Random(seed)
    levels = rng.choice([(), (0.2, 0.5, 0.7)])
    sizes = DecoderSizes(
        rng.randint(1, 9),
        rng.randint(0, 5),
        rng.randint(2, 7),
        slots=rng.randint(1, 3),
        candidate_input_size=3,
        levels=levels,
    )
    parts = {
        "cell": lambda input_size, hidden_size: RandomCell(seed, input_size, hidden_size),
        "pool": create_pool_class(seed),
        "head": lambda input_size, output_size: RandomHead(seed, input_size, output_size),
    }
    return ModelSpec(
        sizes,
        LOSSES[seed % 3],
        exponential=bool(seed % 2),
        memories=("node", "actor"),
        event_inputs=rng.randint(1, 5),
        window=2,
        context_block=CandidateActorsBlock,
        **parts,
    )


def to_tensor(array):
    return Tensor(np.asarray(array, np.float32))


def unroll_cell(cell, events, hidden_size):
    """Return the hidden state after each of `events`, which form sequences of length 2."""
    zeros = to_tensor(np.zeros((EVENT_COUNT // 2, hidden_size)))
    state = (zeros, zeros) if cell.has_tuple_state else zeros
    hidden_states = []
    for time in range(2):
        state = cell(events[time::2], state)
        hidden_states.append(state[0] if cell.has_tuple_state else state)
    return Tensor.stack(*hidden_states, dim=1).flatten(0, 1)


def compute_tinygrad_reference(seed):
    """Return a random problem, and the outputs and gradients that tinygrad computes for it."""
    spec = create_random_spec(seed)
    sizes = spec.sizes
    problem = SyntheticProblem(spec, sample_count=9, seed=seed)
    with isolate_context(), Context(NOOPT=1):
        decoder = Decoder(sizes, spec.pool, spec.head, spec.context_block, spec.output_layer)
        cells = {name: spec.cell(spec.event_inputs + sizes.embedding, sizes.hidden) for name in spec.memories}
        weights = get_parameters(cells) | get_parameters(decoder)
        for name, weight in weights.items():
            weight.replace(to_tensor(problem.weights[name]))
        events = to_tensor(problem.event_features)
        inputs = {"context": to_tensor(problem.context), "slots": to_tensor(problem.candidates)}
        if sizes.embedding:
            weights["embedding"] = to_tensor(problem.weights["embedding"])
            one_hot = np.eye(NODE_COUNT)
            inputs["embedding"] = to_tensor(one_hot[problem.nodes]) @ weights["embedding"]
            events = events.cat(to_tensor(one_hot[problem.embedding_indices].sum(1)) @ weights["embedding"], dim=1)
        for name, rows in ("node", problem.state_rows[:, :1]), ("actor", problem.state_rows[:, 1:]):
            selection = to_tensor(np.eye(EVENT_COUNT + 1)[rows][..., 1:])
            inputs[name] = selection @ unroll_cell(cells[name], events, sizes.hidden)
        outputs = decoder(inputs)
        loss = SampleLoss(spec.loss, (), to_tensor(problem.loss_inputs), spec.exponential)(outputs).sum()
        del weights["varies"]
        gradients = [gradient.contiguous() for gradient in loss.gradient(*weights.values())]
        Tensor.realize(outputs, *gradients)
        return problem, outputs.numpy(), dict(zip(weights, (gradient.numpy() for gradient in gradients), strict=True))


@pytest.mark.parametrize("seed", range(MODEL_COUNT))
def test_fused_outputs_and_gradients_match_tinygrad(seed, devices):
    problem, expected_outputs, expected_gradients = compute_tinygrad_reference(seed)
    assert np.isfinite(expected_outputs).all()
    assert all(np.isfinite(gradient).all() for gradient in expected_gradients.values())
    assert sum(gradient.any() for gradient in expected_gradients.values()) > len(expected_gradients) / 2
    for device in devices:
        outputs, gradients = problem.run_kernels(device)
        np.testing.assert_allclose(outputs, expected_outputs, rtol=1e-3, atol=1e-4)
        for name, expected in expected_gradients.items():
            np.testing.assert_allclose(
                gradients[name], expected, atol=1e-4 + 1e-3 * np.abs(expected).max(), err_msg=name
            )
