"""The kernels' sigmoid and tanh, compared with float64 over the full float32 range."""

import numpy as np
import pytest

from tests.shell.problems import SyntheticProblem
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.training.model_spec import ModelSpec

EDGE_CASES = [0.0, 1e-30, 60.0, 87.0, 89.0, 1e4, 1e37, np.inf]
INPUTS = np.concatenate([np.linspace(-20, 20, 4001), EDGE_CASES, np.negative(EDGE_CASES), [np.nan]]).astype(np.float32)


@pytest.mark.parametrize(("name", "reference"), [("sigmoid", lambda x: np.tanh(x / 2) / 2 + 0.5), ("tanh", np.tanh)])
def test_activation_matches_float64_and_propagates_nan(name, reference, device):
    spec = ModelSpec(DecoderSizes(1), "huber", head=lambda input_size, output_size: lambda x: getattr(x, name)())
    problem = SyntheticProblem(spec, sample_count=len(INPUTS))
    problem.context[:, 0] = INPUTS
    problem.weights["varies"][:] = 1
    _, compute_outputs = problem.create_executors(device)
    np.testing.assert_allclose(compute_outputs()[:, 0], reference(INPUTS.astype(np.float64)), rtol=0, atol=5e-7)
