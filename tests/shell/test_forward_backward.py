"""The kernels of the built-in networks, compared with a float64 NumPy model and its finite differences."""

import numpy as np
import pytest

from tests.shell.problems import BUILTIN_SPECS, QUANTILE_LEVELS, SAMPLE_COUNT, get_builtin_problem

FINITE_DIFFERENCE_STEP = 1e-6


class ReferenceModel:
    """The built-in network and losses for `problem`, in NumPy, with `weights`."""

    def __init__(self, problem, weights):
        self.problem = problem
        self.weights = weights
        self.spec = problem.spec

    def apply_activation(self, x):
        return np.tanh(x) if self.spec.activation == "tanh" else np.maximum(x, 0)

    def apply_linear(self, name, *inputs):
        return np.concatenate(inputs, -1) @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def apply_gru(self, prefix, x, state):
        weights = self.weights
        x_reset, x_update, x_new = np.split(weights[f"{prefix}.weight_ih"] @ x + weights[f"{prefix}.bias_ih"], 3)
        h_reset, h_update, h_new = np.split(weights[f"{prefix}.weight_hh"] @ state + weights[f"{prefix}.bias_hh"], 3)
        update_gate = 1 / (1 + np.exp(-x_update - h_update))
        return (1 - update_gate) * np.tanh(x_new + h_new / (1 + np.exp(-x_reset - h_reset))) + update_gate * state

    def compute_states(self, memory):
        """Return the state table of `memory`: a row of zeros, and then the state after each event."""
        spec = self.spec
        states = [np.zeros(spec.sizes.hidden)]
        for row, features in enumerate(self.problem.event_features):
            x = features
            if spec.sizes.embedding:
                x = np.append(x, self.weights["embedding"][self.problem.embedding_indices[row]].sum(0))
            if spec.timed:
                x = np.append(x, np.cos(self.apply_linear(f"{memory}.waves", x[:1])))
            previous_state = states[-1] if row % spec.window else states[0]
            states.append(self.apply_gru(f"{memory}.cell" if spec.timed else memory, x, previous_state))
        return np.array(states)

    def pool_candidates(self, query_features):
        """Return the softmax-weighted mean of the candidate encodings. Its last column is the candidate estimate."""
        candidates = self.problem.candidates
        actor_states = self.compute_states("actor")[self.problem.state_rows[:, 1:]]
        query_term = self.apply_linear("candidates.query", *query_features)[:, None]
        hidden = self.apply_activation(self.apply_linear("candidates.first", candidates, actor_states) + query_term)
        hidden = self.apply_activation(self.apply_linear("candidates.second", hidden))
        estimates = candidates[..., 1:2] + self.apply_linear("candidates.correction", hidden)
        null_encoding = np.tile(self.weights["candidates.nobody"], (len(candidates), 1, 1))
        encodings = np.concatenate([null_encoding, np.concatenate([hidden, estimates], -1)], 1)
        attention = np.exp(self.apply_linear("pool.score", encodings)) * np.insert(candidates[..., :1], 0, 1, axis=1)
        return (attention * encodings).sum(1) / attention.sum(1)

    def compute_raw_outputs(self):
        """Return the median, followed by the log distances between quantiles."""
        problem = self.problem
        sizes = self.spec.sizes
        features = [problem.context * self.weights["varies"][: sizes.context]]
        if sizes.embedding:
            features.append(self.weights["embedding"][problem.nodes])
        if sizes.hidden:
            features.append(self.compute_states("node")[problem.state_rows[:, 0]])
        if sizes.slots:
            features.append(self.pool_candidates(features))
        candidate_estimate = features[-1][:, -1] if sizes.slots else 0
        for layer_index in range(len(self.spec.widths)):
            features = [self.apply_activation(self.apply_linear(f"head.layers.{layer_index}", *features))]
        outputs = self.apply_linear("head.out", *features)
        outputs[:, 0] += candidate_estimate
        return outputs

    def compute_quantiles(self, detached_median):
        """Return the quantiles: two below the median and one above, measured from `detached_median`."""
        outputs = self.compute_raw_outputs()
        if outputs.shape[1] == 1:
            return outputs
        inner_gap, outer_gap, upper_gap = 0.3 * np.exp(np.clip(outputs[:, 1:], -8, 8)).T
        inner_quantile = detached_median - inner_gap
        return np.stack([inner_quantile - outer_gap, inner_quantile, outputs[:, 0], detached_median + upper_gap], 1)

    def compute_loss(self, detached_median):
        """Return the loss summed over all samples."""
        labels, scale, shift, residual_scale = self.problem.loss_inputs.T[..., None]
        residuals = residual_scale * self.compute_quantiles(detached_median)
        forecasts = shift + scale * (np.exp(np.clip(residuals, -8, 8)) if self.spec.exponential else residuals)
        errors = labels - forecasts
        if self.spec.loss == "huber":
            return np.where(abs(errors) < 0.25, errors**2 / 2, 0.25 * abs(errors) - 0.25**2 / 2).sum()
        if self.spec.loss == "poisson":
            return (forecasts - labels * np.log(forecasts)).sum()
        levels = np.array(QUANTILE_LEVELS)
        return (np.maximum(errors * levels, errors * (levels - 1)) * [0.2, 0.2, 1, 0.2]).sum()

    def estimate_derivative(self, name, flat_index, detached_median):
        """Return the central difference of the loss with respect to one element of the weight `name`."""
        step = np.zeros_like(self.weights[name])
        step.flat[flat_index] = FINITE_DIFFERENCE_STEP
        upper_loss, lower_loss = (
            ReferenceModel(self.problem, self.weights | {name: weight}).compute_loss(detached_median)
            for weight in (self.weights[name] + step, self.weights[name] - step)
        )
        return (upper_loss - lower_loss) / (2 * FINITE_DIFFERENCE_STEP)


@pytest.fixture(params=BUILTIN_SPECS)
def reference(request):
    problem = get_builtin_problem(request.param)
    return ReferenceModel(problem, {name: weight.astype(np.float64) for name, weight in problem.weights.items()})


def test_outputs_match_float64_reference(reference, device):
    outputs, _ = reference.problem.run_kernels(device)
    expected = reference.compute_quantiles(reference.compute_raw_outputs()[:, 0])
    np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=2e-5)


def test_gradients_match_finite_differences(reference, device):
    rng = np.random.default_rng(0)
    median = reference.compute_raw_outputs()[:, 0]
    _, gradients = reference.problem.run_kernels(device)
    assert set(gradients) - reference.problem.traced.trainable_names == {"varies"}
    assert not gradients.pop("varies").any()
    for name, gradient in gradients.items():
        indices = rng.permutation(gradient.size)[:12]
        expected = [reference.estimate_derivative(name, index, median) for index in indices]
        assert gradient.flat[indices] == pytest.approx(expected, rel=2e-3, abs=2e-4), name


@pytest.mark.parametrize(("worker_count", "vector_width", "tolerance"), [(3, 8, 0), (2, 16, 1e-3)])
def test_results_are_identical_across_thread_counts_and_close_across_vector_widths(
    worker_count, vector_width, tolerance, monkeypatch
):
    monkeypatch.setattr("tinymesh.shell.runtime.launcher.MIN_PARALLEL_FLOPS", 0)
    problem = get_builtin_problem("pinball")
    batch = np.arange(700) % SAMPLE_COUNT
    expected_outputs, expected_gradients = problem.run_kernels("CPU", batch, worker_count=1, vector_width=8)
    outputs, gradients = problem.run_kernels("CPU", batch, worker_count=worker_count, vector_width=vector_width)
    np.testing.assert_allclose(outputs, expected_outputs, rtol=tolerance, atol=tolerance)
    for name, expected in expected_gradients.items():
        np.testing.assert_allclose(gradients[name], expected, rtol=tolerance, atol=tolerance, err_msg=name)
