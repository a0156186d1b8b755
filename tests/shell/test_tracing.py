"""What the tracer rejects, and how it handles dropout and weight initialization."""

import numpy as np
import pytest
from tinygrad import Tensor, nn

from tests.shell.problems import SyntheticProblem
from tinymesh.fold import InputError
from tinymesh.shell.compiler.tinygrad_context import isolate_context
from tinymesh.shell.compiler.tracing import initialize_weights
from tinymesh.shell.nn.cells import GRU
from tinymesh.shell.nn.context_blocks import CandidateActorsBlock
from tinymesh.shell.nn.pools import SoftmaxPool
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.training.model_spec import ModelSpec


def create_head_class(transform):
    """Return a head that applies `transform`, a function or a module, and then a linear layer."""

    class Head:
        def __init__(self, input_size, output_size):
            self.layer = nn.Linear(input_size, output_size)
            self.transform = transform

        def __call__(self, x):
            return self.layer(self.transform(x))

    return Head


def create_batch_norm_head(input_size, output_size):
    return create_head_class(nn.BatchNorm(input_size))(input_size, output_size)


def create_small_spec(loss="huber", **parts):
    sizes = DecoderSizes(3, hidden=4, slots=2, candidate_input_size=3)
    return ModelSpec(
        sizes, loss, memories=("node", "actor"), event_inputs=2, window=2, context_block=CandidateActorsBlock, **parts
    )


@pytest.mark.parametrize(
    "parts",
    [
        {"head": create_head_class(lambda x: x - x.mean(0))},
        {"head": create_batch_norm_head},
        {"head": create_head_class(lambda x: x.softmax(0))},
        {"head": create_head_class(lambda x: x.cumsum(0))},
        {"head": create_head_class(lambda x: x + x[0])},
        {"head": create_head_class(lambda x: x + x[1])},
        {"head": create_head_class(lambda x: x.flip(0))},
        {"head": create_head_class(lambda x: x / x.shape[0])},
        {"head": create_head_class(lambda x: (x @ x.T).softmax() @ x)},
        {"pool": lambda slots, mask: slots.sum(1) / mask.sum()},
        {"cell": lambda input_size, hidden_size: lambda x, state: state + x.max()},
        {"loss": lambda outputs, labels: (outputs[:, 0] - labels.mean()).abs()},
    ],
)
def test_cross_sample_dependence_is_rejected(parts):
    with pytest.raises(InputError, match="leak future data"):
        SyntheticProblem(create_small_spec(**parts))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"head": create_head_class(lambda x: x.bitcast("int32").float())}, "no BITCAST"),
        ({"head": create_head_class(lambda x: x.half().float())}, "no cast to half"),
        ({"head": create_head_class(lambda x: x + Tensor.rand(*x.shape))}, "random numbers outside training"),
        ({"head": create_head_class(lambda x: x.no_such_method())}, "cannot be traced: AttributeError"),
        ({"head": lambda input_size, output_size: nn.Linear(input_size, output_size + 1)}, r"a head must .*\[3, 1\]"),
        ({"loss": lambda outputs, labels: (outputs[:, 0] - labels).abs().mean()}, "for each sample"),
        ({"cell": lambda *_: lambda x, state: x}, r"must return a state of shape \[batch, 4\]"),
        ({"cell": lambda *_: lambda x, state: (state + x[:, :1]).dropout(0.5)}, "cannot draw random"),
        ({"pool": lambda slots, mask: slots}, "a pool must"),
    ],
)
def test_untraceable_model_error_names_the_cause(parts, message):
    with pytest.raises(InputError, match=message):
        SyntheticProblem(create_small_spec(**parts))


def test_dropout_applies_only_in_training_and_preserves_the_mean(device):
    def run_with_dropout(probability):
        head = create_head_class(lambda x: x.square().dropout(probability))
        spec = ModelSpec(DecoderSizes(6), lambda outputs, _: outputs[:, 0], head=head)
        outputs, gradients = SyntheticProblem(spec, sample_count=4000).run_kernels(device)
        return outputs, gradients["head.layer.weight"]

    expected_outputs, expected_gradient = run_with_dropout(0)
    outputs, gradient = run_with_dropout(0.5)
    np.testing.assert_array_equal(outputs, expected_outputs)
    relative_difference = np.abs(gradient / expected_gradient - 1)
    assert (relative_difference > 1e-4).all()
    assert (relative_difference < 0.12).all()


@pytest.fixture(scope="module")
def module():
    with isolate_context():
        return {
            "gru": GRU(40, 16),
            "pool": SoftmaxPool(3),
            "normal": Tensor.normal(5000, mean=2, std=3),
            "literal": Tensor([1.5, 2.5]),
            "eye": Tensor.eye(2) * 3,
        }


def test_initial_weights_follow_the_module_initializers(module):
    weights = initialize_weights(module, np.random.default_rng(0))
    assert 0.24 < np.abs(weights["gru.weight_ih"]).max() <= 0.25
    assert not weights["pool.score.weight"].any()
    assert weights["normal"].mean() == pytest.approx(2, abs=0.15)
    assert weights["normal"].std() == pytest.approx(3, abs=0.15)
    assert weights["literal"].tolist() == [1.5, 2.5]
    assert weights["eye"].tolist() == [[3, 0], [0, 3]]


def test_initial_weights_are_determined_by_the_seed(module):
    baseline, same_seed, different_seed = (
        initialize_weights(module, np.random.default_rng(seed))["normal"] for seed in (0, 0, 1)
    )
    assert (baseline == same_seed).all()
    assert (baseline != different_seed).all()
