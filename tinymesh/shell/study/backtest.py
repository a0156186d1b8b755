"""The folds of a backtest, whose origin rolls forward through a task's test period."""

from itertools import pairwise

import numpy as np

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.evaluation import splits
from tinymesh.fold.task import Task

MAX_FOLD_COUNT = 100


def create_fold_tasks(task: Task, fold_count: int) -> list[Task]:
    """Return tasks whose test periods are equal parts of that of `task`. Both boundaries advance, so training grows."""
    if isinstance(fold_count, bool) or not hasattr(fold_count, "__index__") or not 1 <= fold_count <= MAX_FOLD_COUNT:
        raise InputError(f"folds must be an integer from 1 to {MAX_FOLD_COUNT}, got {fold_count!r}")
    if task.user_arms:
        raise InputError(
            f"{task.user_arms[0]} holds fixed predictions, which no fold can refit: use Arm(learner=...) instead"
        )
    is_resolved = ~np.isnan(task.target)
    splits.require_targets(task.split[is_resolved], splits.TEST)
    validation_from, test_from = task.boundaries
    test_duration = int(task.queries.cutoff[is_resolved].max()) + 1 - test_from
    offsets = [test_duration * index // int(fold_count) for index in range(fold_count)]
    offsets.append(int(task.queries.cutoff.max()) + 1 - test_from)
    fold_tasks = []
    for fold_index, (start, end) in enumerate(pairwise(offsets)):
        try:
            fold_task = task.rebuild_with_boundaries((validation_from + start, test_from + start))
            fold_task = fold_task.truncate_test(test_from + end)
            splits.require_targets(fold_task.split[~np.isnan(fold_task.target)], splits.TEST)
        except InputError as error:
            raise InputError(f"in fold {fold_index} of {fold_count}, {error}; or reduce folds") from None
        fold_tasks.append(fold_task)
    return fold_tasks
