"""The validated arms, seeds and settings of a study, before it runs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np
from attrs import evolve, frozen
from toolz import frequencies, unique

from tinymesh.fold.common.errors import InputError, require_type
from tinymesh.fold.config.arms import (
    FAMILIES,
    INCUMBENT,
    TRUE_RELATION,
    USER_PREFIX,
    Arm,
    ArmLabel,
    filter_by_role,
    parse_arm_label,
)
from tinymesh.fold.config.settings import Settings, validate_overrides_used
from tinymesh.fold.task import Task
from tinymesh.shell.runtime.device import select_device

MAX_SEED_COUNT = 1000

type Parts = Mapping[str, object]
"""The arguments that replace fields of an `Arm`, such as `cell`; None for those that were not passed."""

type Job = tuple[str, int]
"""The label of a learned arm, and a seed."""


@frozen(eq=False)
class StudyPlan:
    """A study that is ready to run. `arm_labels` lists all arms in order, and `learned_arms` those that are trained."""

    task: Task
    arm_labels: tuple[str, ...]
    learned_arms: Mapping[str, Arm]
    seeds: tuple[int, ...]
    settings: Settings
    device: str

    @classmethod
    def from_arguments(
        cls,
        task: Task,
        arms: Sequence[str | Arm] | None,
        seeds: Sequence[int],
        settings: Settings,
        overrides: Mapping[str, object],
        device: str | None,
        parts: Parts,
    ) -> Self:
        """Validate the arguments of `study`, and add the arms that model selection compares with.

        `parts` apply to every learned family except the incumbent's, so that the promotion threshold is fixed.
        """
        custom_arms = [
            *validate_custom_arm(task, arm).with_controls(task.controls) for arm in arms or () if isinstance(arm, Arm)
        ]
        requested_labels = None if arms is None else [arm for arm in arms if not isinstance(arm, Arm)]
        labels = select_arm_labels(task, requested_labels, [arm.label for arm in custom_arms])
        built_in_arms = [Arm.from_label(label) for label in task.learned_arms if label in labels]
        learned_arms = {arm.label: arm for arm in (*built_in_arms, *custom_arms)}
        learned_arms |= assign_parts([arm for arm in learned_arms.values() if arm.name != INCUMBENT], parts)
        settings = resolve_settings(settings, overrides, learned_arms.values())
        return cls(task, labels, learned_arms, validate_seeds(seeds), settings, select_device(device).name)

    @property
    def jobs(self) -> list[Job]:
        """The training jobs, ordered so that those that share a dataset are consecutive."""
        arms = sorted(self.learned_arms.values(), key=lambda arm: (arm.like, arm.relation))
        return [(arm.label, seed) for arm in arms for seed in self.seeds]


def select_arm_labels(
    task: Task, requested_labels: Sequence[str] | None, custom_labels: Sequence[str]
) -> tuple[str, ...]:
    """Return the labels of the arms to run, in order. If `requested_labels` is None, all arms of `task` run."""
    task_labels = (*task.baseline_forecasts, *task.learned_arms)
    validate_arm_labels(task, requested_labels or (), custom_labels, task_labels)
    if requested_labels is None:
        return task_labels
    selected_labels = {*requested_labels, *custom_labels, *task.user_arms}
    incumbent = task.selection_criteria.incumbent
    if incumbent is None or filter_by_role(selected_labels, "challenger"):
        selected_labels.update(filter_by_role(task_labels, "baseline"))
        if incumbent is not None:
            selected_labels.add(incumbent)
    labels = tuple(label for label in (*task_labels, *custom_labels) if label in selected_labels)
    if not labels:
        reasons = "; ".join(f"{label} is unavailable: {task.unavailable[label]}" for label in requested_labels)
        raise InputError(f"no arm is left to run. {reasons}".strip())
    return labels


def validate_arm_labels(
    task: Task, requested_labels: Sequence[str], custom_labels: Sequence[str], task_labels: Sequence[str]
) -> None:
    """Check that `task` has each of `requested_labels`, and that no two arms share a label."""
    for label in requested_labels:
        if label not in (*task_labels, *task.unavailable):
            hint = " (it needs events with actors)" if parse_arm_label(str(label)).name == "actor" else ""
            raise InputError(f"this task has no arm {label!r}{hint}; its arms are {', '.join(task_labels)}")
    for label, count in frequencies([*custom_labels, *task_labels]).items():
        if count > 1:
            raise InputError(f"two arms are called {label}: each Arm needs a unique name")


def validate_custom_arm(task: Task, arm: Arm) -> Arm:
    """Return `arm` if its name is not reserved and `task` supports its family."""
    if arm.name in (*FAMILIES, USER_PREFIX.rstrip("/")):
        raise InputError(f"the name {arm.name!r} is a built-in family's: give the Arm another name")
    if str(ArmLabel(arm.like, TRUE_RELATION)) not in task.learned_arms:
        family_names = unique(parse_arm_label(label).name for label in task.learned_arms)
        options = " or ".join(f"like={name!r}" for name in family_names) or "no learned arms"
        raise InputError(f"the arm {arm.name!r} has like={arm.like!r}, but this task supports {options}")
    return arm


def assign_parts(arms: Collection[Arm], parts: Parts) -> dict[str, Arm]:
    """Return `arms` by label, each with those of `parts` that it accepts and lacks. An unused part is an error."""
    parts = {name: part for name, part in parts.items() if part is not None}
    parts_by_label = {
        arm.label: {
            name: parts[name]
            for name in (*arm.family.parts, "quantiles", "distribution", "selection_metric")
            if name in parts and getattr(arm, name) is None
        }
        for arm in arms
    }
    for name in parts:
        if not any(name in arm_parts for arm_parts in parts_by_label.values()):
            labels = ", ".join(parts_by_label) or "none accepts it"
            raise InputError(f"{name}= has no effect on the selected arms ({labels}): remove it")
    return {arm.label: evolve(arm, **parts_by_label[arm.label]) for arm in arms}  # type: ignore[arg-type]


def resolve_settings(settings: Settings, overrides: Mapping[str, object], arms: Collection[Arm]) -> Settings:
    """Apply `overrides` to `settings`, and check that every override, including per-arm ones, affects one of `arms`."""
    require_type(settings, Settings, "settings must be a `Settings`, such as `task.settings.changed(steps=100)`")
    settings = settings.changed(**overrides)
    validate_overrides_used(overrides, arms)
    for arm in arms:
        settings.resolve_for_arm(arm)
        validate_overrides_used(arm.settings, [arm])
    return settings


def validate_seeds(seeds: Sequence[int]) -> tuple[int, ...]:
    """Return `seeds` as a tuple of distinct integers in `[0, 2**31)`."""
    require_type(seeds, Collection, "seeds must be a list, such as [0, 1, 2]")
    are_in_range = all(isinstance(seed, int | np.integer) and 0 <= seed < 2**31 for seed in seeds)
    if not are_in_range or not 0 < len(set(seeds)) == len(seeds) <= MAX_SEED_COUNT:
        raise InputError(f"seeds must be 1 to {MAX_SEED_COUNT} distinct integers in [0, 2**31), got {list(seeds)[:20]}")
    return tuple(map(int, seeds))
