"""Class codes, in which the classes of the training split come first."""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import NULL_INDEX, fill_nan, take_with_default
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.index.columns import extend_vocabulary
from tinymesh.fold.targets.labeled_queries import LabeledQueries

MAX_CLASSES = 1024
MAX_PROBABILITIES = 10**9


def recode_classes(labeled: LabeledQueries, training_classes: tuple[str, ...]) -> LabeledQueries:
    """Return `labeled` recoded so that each of `training_classes` has its index in that tuple as its code."""
    class_count = len(training_classes)
    if class_count < 2:
        raise InputError(f"labels need at least two classes, but every training label is {training_classes[0]!r}")
    if class_count > MAX_CLASSES or class_count * len(labeled) > MAX_PROBABILITIES:
        raise InputError(
            f"training has {class_count:,} classes for {len(labeled):,} targets, and the limits are "
            f"{MAX_CLASSES:,} classes and {MAX_PROBABILITIES:,} probabilities: merge rare classes, or pass fewer rows"
        )
    classes, new_codes = extend_vocabulary(training_classes, labeled.classes)
    codes = fill_nan(labeled.labels, NULL_INDEX).astype(np.int64)
    return evolve(labeled, labels=take_with_default(new_codes.astype(np.float64), codes, np.nan), classes=classes)
