"""The fused AdamW step."""

import numpy as np

from tests.shell.problems import BUILTIN_SPECS, NODE_COUNT, SAMPLE_COUNT, SyntheticProblem, get_builtin_problem
from tinymesh.fold.common.array_ops import NULL_INDEX


def test_one_step_updates_every_weight_of_both_cells():
    problem = get_builtin_problem("pinball")
    train_step, compute_outputs = problem.create_executors("CPU")
    compute_outputs()
    train_step.run_steps(np.arange(SAMPLE_COUNT)[None], np.full(1, 0.01), weight_decay=0)
    updated_weights = problem.network.unflatten_weights(train_step.weights.copy_to_host(), NODE_COUNT)
    cell_weight_names = [name for name in updated_weights if name.startswith(("node.", "actor."))]
    assert len(cell_weight_names) == 8
    assert all((updated_weights[name] != problem.weights[name]).all() for name in cell_weight_names)


def test_steps_match_numpy_adamw(device):
    problem = SyntheticProblem(BUILTIN_SPECS["huber"])
    network = problem.network
    train_step, _ = problem.create_executors(device)
    batches = np.random.default_rng(1).integers(NULL_INDEX, SAMPLE_COUNT, size=(3, 70))
    train_step.run_steps(batches, np.full(3, 0.01), weight_decay=0.5)
    first_moment = second_moment = 0
    for step, batch in enumerate(batches, 1):
        _, gradients = problem.run_kernels(device, batch[batch != NULL_INDEX])
        gradient = network.flatten_weights(gradients)
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.99 * second_moment + 0.01 * gradient**2
        update = first_moment / (1 - 0.9**step) / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-8)
        buffer = network.flatten_weights(problem.weights) * 0.995 - 0.01 * update
        problem.weights = network.unflatten_weights(buffer, NODE_COUNT) | {"varies": problem.weights["varies"]}
    np.testing.assert_allclose(train_step.weights.copy_to_host(), network.flatten_weights(problem.weights), atol=1e-5)
