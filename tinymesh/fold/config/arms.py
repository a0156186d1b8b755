"""Arms: the built-in model families, custom models, and the role that an arm's label gives it in a study."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

from attrs import evolve, field, frozen

from tinymesh.fold.common.errors import InputError

type Role = Literal["baseline", "incumbent", "control", "challenger"]
type Part = Callable[..., Any]

TRUE_RELATION = "true"
MEMORYLESS = "memoryless"
"""The control of a model that follows a named actor. It has no cell, and reads only that actor's latest event."""

CONTROLS = ("self", "reverse", "permuted", MEMORYLESS)
INCUMBENT = "topology"
USER_PREFIX = "user/"
"""The label prefix of predictions that a user enters as a challenger."""

PARTS = ("cell", "pool", "head", "loss")
MAX_QUANTILES = 19


@frozen
class ArmLabel:
    """A parsed label `name/relation`. A baseline's label is its `name`, and its `relation` is None.

    Only an arm with the role "challenger" can be promoted.
    """

    name: str
    relation: str | None = None

    def __str__(self) -> str:
        return self.name if self.relation is None else f"{self.name}/{self.relation}"

    @property
    def role(self) -> Role:
        """The arm's role in a study."""
        if self.relation is None:
            return "baseline"
        if self.relation in CONTROLS:
            return "control"
        return "incumbent" if self.name == INCUMBENT else "challenger"

    def is_variant_of(self, other: ArmLabel) -> bool:
        """Return whether `other` has the true relation and this arm is the same model with another relation."""
        return self.relation not in (None, TRUE_RELATION) and other == ArmLabel(self.name, TRUE_RELATION)


def parse_arm_label(label: str) -> ArmLabel:
    """Split `label` at its last slash.

    >>> [parse_arm_label(label).role for label in ("plan", "topology/true", "user/mine/permuted", "user/mine")]
    ['baseline', 'incumbent', 'control', 'challenger']
    """
    name, separator, relation = label.rpartition("/")
    return ArmLabel(name, relation) if separator else ArmLabel(label)


def filter_by_role(labels: Iterable[str], role: Role) -> list[str]:
    """Return the `labels` that have `role`, in their order."""
    return [label for label in labels if parse_arm_label(label).role == role]


@frozen(kw_only=True)
class Family:
    """The options that the arms of one model family accept.

    Attributes:
        name: The first component of the built-in arms' labels.
        relations: The relations that a study runs by default.
        optional_relations: Further relations, which only some targets run.
        parts: The parts that an `Arm` may replace.
        memories: The names of the recurrent states.
        unused_settings: The settings that have no effect on this family.
        has_default_intervals: Whether models predict quantiles when none are requested.
    """

    name: str
    relations: tuple[str, ...]
    optional_relations: tuple[str, ...] = ()
    parts: tuple[str, ...]
    memories: tuple[str, ...] = ()
    unused_settings: tuple[str, ...] = ()
    has_default_intervals: bool = False


FAMILIES = frozendict(
    (family.name, family)
    for family in (
        Family(
            name=INCUMBENT,
            relations=("self", "true", "reverse", "permuted"),
            parts=("head", "loss"),
            unused_settings=("hidden", "window", "candidates", "max_age", "pretrain"),
        ),
        Family(
            name="memory",
            relations=("node_local", "self", "true", "reverse", "permuted"),
            parts=("cell", "head", "loss"),
            memories=("node",),
            unused_settings=("candidates", "max_age"),
        ),
        Family(
            name="actor",
            relations=("true", "reverse", "permuted"),
            optional_relations=(MEMORYLESS,),
            parts=PARTS,
            memories=("node", "actor"),
            unused_settings=("pretrain",),
            has_default_intervals=True,
        ),
    )
)


def parse_quantile_levels(quantiles: Iterable[float] | None) -> tuple[float, ...] | None:
    """Return the distinct levels of `quantiles` in ascending order, or None if `quantiles` is None.

    >>> parse_quantile_levels([0.95, 0.05])
    (0.05, 0.95)
    """
    if quantiles is None:
        return None
    error = InputError(
        f"quantiles must be up to {MAX_QUANTILES} levels between 0 and 1, such as (0.1, 0.9), got {quantiles!r}"
    )
    try:
        levels = tuple(sorted({round(float(level), 9) for level in quantiles}))
    except TypeError, ValueError:
        raise error from None
    if len(levels) > MAX_QUANTILES or not all(0 < level < 1 for level in levels):
        raise error
    return levels


@frozen(eq=False)
class Arm:
    """A custom model, which has the inputs of a built-in family and replaces some of its parts.

    In a study it runs as `name/true`, together with its controls. A part that is None is the built-in one.

    Args:
        name: The first component of the arm's label. It must not contain a slash.
        like: The family whose inputs the model reads: "topology", "memory" or "actor".
        cell: A factory of the recurrent cell. The "topology" family has none.
        pool: A factory of the pool over candidate actors. Only the "actor" family has one.
        head: A factory of the output network.
        loss: The training loss.
        learner: A function from a seed to an estimator with `fit` and `predict`, which replaces the head.
        distribution: The family of a duration's distribution, such as `tinymesh.nn.Weibull()`.
        selection_metric: The validation metric that selects the checkpoint, as for `fit`.
        quantiles: The quantile levels to predict, each strictly between 0 and 1.
        settings: Setting overrides that apply to this arm only.
        relation: "true", or the name of a control.

    Raises:
        InputError: If an argument is invalid, or replaces a part that the family does not have.

    >>> [arm.label for arm in Arm("wide", like="memory", settings={"hidden": 16}).with_controls()]
    ['wide/true', 'wide/reverse', 'wide/permuted']
    """

    name: str
    like: str = "actor"
    cell: Part | None = field(default=None, kw_only=True)
    pool: Part | None = field(default=None, kw_only=True)
    head: Part | None = field(default=None, kw_only=True)
    loss: Part | None = field(default=None, kw_only=True)
    learner: Part | None = field(default=None, kw_only=True)
    distribution: Any = field(default=None, kw_only=True)
    selection_metric: str | None = field(default=None, kw_only=True)
    quantiles: tuple[float, ...] | None = field(default=None, kw_only=True, converter=parse_quantile_levels)
    settings: Mapping[str, object] = field(factory=dict, kw_only=True)
    relation: str = field(default=TRUE_RELATION, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "/" in self.name:
            raise InputError(f"name must be a non-empty string with no slash, got {self.name!r}")
        if not isinstance(self.like, str) or self.like not in FAMILIES:
            raise InputError(f"like must be one of {', '.join(FAMILIES)}, got {self.like!r}")
        if self.relation not in (*self.family.relations, *self.family.optional_relations):
            relations = ", ".join(self.family.relations)
            raise InputError(f"relation must be one of {relations} for the {self.like} arms, got {self.relation!r}")
        for part_name, part in self.custom_parts.items():
            if not callable(part):
                raise InputError(f"{part_name} must be a class or a function, got {part!r}")
            if part_name not in (*self.family.parts, "learner"):
                raise InputError(f"the {self.like} arms have no {part_name}, so {part_name}= would have no effect")

    @classmethod
    def from_label(cls, label: str) -> Self:
        """Return the built-in arm that has `label`, such as "actor/true"."""
        parsed_label = parse_arm_label(label)
        return cls(parsed_label.name, parsed_label.name, relation=parsed_label.relation or "")

    @property
    def label(self) -> str:
        """The label `name/relation`, which identifies the arm in a study."""
        return str(ArmLabel(self.name, self.relation))

    @property
    def family(self) -> Family:
        """The family that `like` names."""
        return FAMILIES[self.like]

    @property
    def custom_parts(self) -> dict[str, Part]:
        """The parts that replace built-in ones, by name."""
        parts = {"cell": self.cell, "pool": self.pool, "head": self.head, "loss": self.loss, "learner": self.learner}
        return {name: part for name, part in parts.items() if part is not None}

    def with_controls(self, controls: Iterable[str] = ("reverse", "permuted")) -> tuple[Self, ...]:
        """Return this arm followed by its controls.

        Args:
            controls: The relation of each control.

        Returns:
            This arm and a copy for each of `controls`, or only this arm if its `relation` is not "true".
        """
        if self.relation != TRUE_RELATION:
            return (self,)
        return self, *(evolve(self, relation=relation) for relation in controls)


def list_family_arms(*families: str) -> tuple[str, ...]:
    """Return the labels of the default arms of `families`.

    >>> list_family_arms("actor")
    ('actor/true', 'actor/reverse', 'actor/permuted')
    """
    return tuple(str(ArmLabel(name, relation)) for name in families for relation in FAMILIES[name].relations)
