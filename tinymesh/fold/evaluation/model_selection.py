"""Model selection: which challenger the validation split selects, and whether it may be scored on the test split."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Self

from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.config.arms import filter_by_role, parse_arm_label
from tinymesh.fold.evaluation.class_metrics import ClassScores
from tinymesh.fold.evaluation.metrics import Criterion, Forecast, Gain, SelectionCriteria, bootstrap_gain
from tinymesh.fold.evaluation.numeric_metrics import Scores


@frozen(eq=False)
class SeedResult:
    """The forecast and scores of one arm with one seed. `seed` is None for an arm that is not trained."""

    arm: str
    seed: int | None
    forecast: Forecast
    scores: Scores | ClassScores


type ResultsByArm = Mapping[str, Sequence[SeedResult]]
"""The results of each arm label, in seed order."""


@frozen
class Comparison:
    """The comparison of `arm` with `rival` on one `metric`, over the `targets` queries that both cover."""

    arm: str
    rival: str
    metric: str
    targets: int
    arm_mean: float
    rival_mean: float
    on_average: bool
    every_seed: bool

    @classmethod
    def from_scores(
        cls, arm: str, rival: str, metric: str, targets: int, arm_scores: Sequence[float], rival_scores: Sequence[float]
    ) -> Self:
        """Compare `arm_scores` with `rival_scores` by seed. A single score is compared with every seed."""
        every_seed = all(
            arm_scores[index % len(arm_scores)] < rival_scores[index % len(rival_scores)]
            for index in range(max(len(arm_scores), len(rival_scores)))
        )
        arm_mean = fmean(arm_scores)
        rival_mean = fmean(rival_scores)
        return cls(arm, rival, metric, targets, arm_mean, rival_mean, arm_mean < rival_mean, every_seed)

    @property
    def passed(self) -> bool:
        """Whether `arm` has the lower error both on average and for every seed."""
        return self.on_average and self.every_seed


@frozen
class Decision:
    """The result of model selection on the validation split.

    Attributes:
        selected: The best challenger, or the best arm if there is no challenger.
        has_challenger: Whether any challenger ran.
        incumbent: The arm that `selected` must beat on every criterion, or None if there is no challenger.
        promoted: Whether all `comparisons` passed and the interval of `least_gain` is above zero.
        comparisons: The comparisons of `selected` with each baseline and the incumbent.
        controls: The comparisons of each model with its controls. They do not affect promotion.
        gain: The gain of `selected` over the incumbent.
        testable_arms: The arms that may be scored on the test split.
        least_gain: The gain of `selected` over its closest rival.
    """

    selected: str
    has_challenger: bool
    incumbent: str | None
    promoted: bool
    comparisons: tuple[Comparison, ...]
    controls: tuple[Comparison, ...]
    gain: Gain | None
    testable_arms: tuple[str, ...]
    least_gain: Gain | None = None


def select_model(results: ResultsByArm, labels: FloatArray, criteria: SelectionCriteria) -> Decision:
    """Select the best challenger in `results`, and decide whether it is promoted."""
    baselines = filter_by_role(results, "baseline")
    challengers = filter_by_role(results, "challenger")
    reference_arms = find_reference_baseline(results, baselines, criteria)
    controls = compare_with_controls(results, criteria)
    if not challengers:
        eligible_arms = [arm for arm in results if not reference_arms or arm in reference_arms or arm not in baselines]
        selected = find_best_arm(results, eligible_arms, criteria)
        return Decision(
            selected=selected,
            has_challenger=False,
            incumbent=None,
            promoted=False,
            comparisons=(),
            controls=controls,
            gain=None,
            testable_arms=tuple(dict.fromkeys((selected, *reference_arms))),
        )

    selected = find_best_arm(results, challengers, criteria)
    incumbent = criteria.incumbent or reference_arms[0]
    rivals = dict.fromkeys([*baselines, incumbent])
    comparisons = tuple(
        compare_with_rival(results, selected, rival, criterion, labels)
        for rival in rivals
        for criterion in (criteria.criteria if rival == incumbent else criteria.criteria[:1])
    )
    gains = {rival: compute_gain_over(results, selected, rival, labels, criteria.criteria[0]) for rival in rivals}
    least_gain = min(gains.values(), key=lambda gain: gain.mean)
    promoted = all(comparison.passed for comparison in comparisons) and least_gain.low > 0
    return Decision(
        selected=selected,
        has_challenger=True,
        incumbent=incumbent,
        promoted=promoted,
        comparisons=comparisons,
        controls=controls,
        gain=gains[incumbent],
        testable_arms=(selected, incumbent) if promoted else reference_arms,
        least_gain=least_gain,
    )


def get_seed_scores(results: ResultsByArm, arm: str, metric: str) -> list[float]:
    """Return the value of `metric` for each seed of `arm`."""
    return [getattr(result.scores, metric) for result in results[arm]]


def find_best_arm(results: ResultsByArm, arms: Sequence[str], criteria: SelectionCriteria) -> str:
    """Return the best of `arms` by the first criterion, breaking ties by the default metric and then by order."""
    metrics = criteria.criteria[0], criteria.default_metric
    return min(arms, key=lambda arm: [fmean(get_seed_scores(results, arm, metric)) for metric in metrics])


def find_reference_baseline(
    results: ResultsByArm, baselines: Sequence[str], criteria: SelectionCriteria
) -> tuple[str, ...]:
    """Return a 1-tuple of the best baseline, preferring full coverage, if `criteria` name no incumbent; else ()."""
    if criteria.incumbent is not None or not baselines:
        return ()
    complete_baselines = [arm for arm in baselines if results[arm][0].scores.coverage == 1]
    return (find_best_arm(results, complete_baselines or baselines, criteria),)


def compute_gain_over(results: ResultsByArm, arm: str, rival: str, labels: FloatArray, criterion: Criterion) -> Gain:
    """Return the gain of `arm` over `rival` in `criterion`, with its bootstrap interval."""
    forecasts = [result.forecast for result in results[arm]]
    rival_forecasts = [result.forecast for result in results[rival]]
    return bootstrap_gain(forecasts, rival, rival_forecasts, labels, criterion)


def compare_with_rival(
    results: ResultsByArm, arm: str, rival: str, criterion: Criterion, labels: FloatArray
) -> Comparison:
    """Compare `arm` with `rival` on the queries that `rival` covers."""
    is_covered = results[rival][0].forecast.is_covered
    arm_errors = [result.forecast.compute_error(criterion, labels, is_covered) for result in results[arm]]
    rival_errors = [result.forecast.compute_error(criterion, labels, is_covered) for result in results[rival]]
    return Comparison.from_scores(arm, rival, criterion, int(is_covered.sum()), arm_errors, rival_errors)


def compare_with_controls(results: ResultsByArm, criteria: SelectionCriteria) -> tuple[Comparison, ...]:
    """Compare each arm that has the true relation with the same model under each other relation."""
    parsed_labels = {arm: parse_arm_label(arm) for arm in results}
    return tuple(
        Comparison.from_scores(
            arm,
            variant,
            metric,
            results[arm][0].scores.covered,
            get_seed_scores(results, arm, metric),
            get_seed_scores(results, variant, metric),
        )
        for arm in results
        for variant in results
        if parsed_labels[variant].is_variant_of(parsed_labels[arm])
        for metric in (criteria.criteria[0], *criteria.control_metrics)
    )
