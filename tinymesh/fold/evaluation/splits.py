"""The assignment of labeled queries to the training, validation and test splits."""

import numpy as np

from tinymesh.fold.common.array_ops import Int64Array, IntArray
from tinymesh.fold.common.errors import InputError

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, STRADDLING = range(4)
PROPORTIONS = (18, 5, 5)
TRAIN_ONLY_BOUNDARIES = (2**63 - 2, 2**63 - 1)
"""The boundaries that assign every query to the training split."""


def split_by_time(cutoff: Int64Array, label_time: Int64Array, validation_from: int, test_from: int) -> Int64Array:
    """Return each query's split code, which is `STRADDLING` if `cutoff` and `label_time` are in different splits.

    >>> split_by_time(np.array([1, 8, 10, 20]), np.array([9, 10, 19, 25]), 10, 20).tolist()
    [0, 3, 1, 2]
    """
    if validation_from >= test_from:
        raise InputError("validation must start before the test split: validation_from must be less than test_from")
    boundaries = np.array([validation_from, test_from])
    cutoff_split = np.searchsorted(boundaries, cutoff, "right")
    return np.where(cutoff_split == np.searchsorted(boundaries, label_time, "right"), cutoff_split, STRADDLING)


def compute_default_boundaries(start_time: int, end_time: int) -> tuple[int, int]:
    """Return the starts of the validation and test splits that divide `[start_time, end_time]` in `PROPORTIONS`.

    >>> compute_default_boundaries(100, 128)
    (118, 123)
    """
    train, validation, _ = PROPORTIONS
    total = sum(PROPORTIONS)
    duration = end_time - start_time
    return start_time + duration * train // total, start_time + duration * (train + validation) // total


def split_by_episode(episode_count: int) -> Int64Array:
    """Return the split codes of 3 or more consecutive episodes, in `PROPORTIONS` with at least one in each split.

    >>> split_by_episode(4).tolist()
    [0, 0, 1, 2]
    """
    _, validation_count, test_count = (max(1, round(episode_count * part / sum(PROPORTIONS))) for part in PROPORTIONS)
    train_count = episode_count - validation_count - test_count
    return np.repeat([TRAIN, VALIDATION, TEST], [train_count, validation_count, test_count])


def count_splits(split_codes: IntArray) -> dict[str, int]:
    """Return the number of `split_codes` in each split, by split name."""
    return {name: int((split_codes == code).sum()) for code, name in enumerate(SPLITS)}


def require_targets(split_codes: IntArray, *required_splits: int) -> None:
    """Raise `InputError` if one of `required_splits` does not occur in `split_codes`."""
    for code in required_splits:
        if not (split_codes == code).any():
            counts = ", ".join(f"{name} {count:,}" for name, count in count_splits(split_codes).items())
            raise InputError(
                f"the {SPLITS[code]} split has no targets ({counts}): "
                "move the validation and test boundaries, or supply more data"
            )
