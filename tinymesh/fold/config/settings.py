"""Model sizes and training hyperparameters."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

import attrs
from attrs import field, frozen

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.arms import FAMILIES, Arm
from tinymesh.fold.config.converters import (
    ACTIVATION_CONVERTER,
    BOOLEAN_CONVERTER,
    OPTIONAL_BOOLEAN_CONVERTER,
    WIDTHS_CONVERTER,
    create_range_converter,
)

type Activation = Literal["tanh", "relu"]

HEAD_SETTINGS = ("widths", "activation")
"""The settings of the built-in head, which have no effect on a custom one."""


def declare_setting(default: object, converter: Any) -> Any:
    """Return an attrs field. Type checkers use its annotation, not the wider input type of `converter`."""
    return field(default=default, converter=converter)


@frozen
class Training:
    """The model sizes and training hyperparameters of one family.

    Args:
        widths: The widths of the head's hidden layers.
        hidden: The size of a cell's state.
        window: The number of latest events through which gradients are backpropagated.
        steps: The number of optimizer steps, or None to derive it from the size of the data.
        checkpoints: The number of validation checkpoints, of which the best is kept.
        batch: The number of samples in each optimizer step.
        learning_rate: Adam's learning rate.
        weight_decay: The weight decay coefficient.
        embedding: The size of each node's learned embedding.
        embedding_spread: The scale of the random initialization of embeddings.
        anneal: Whether the learning rate decays to zero.
        activation: The activation function of the head, "tanh" or "relu".
        pretrain: Whether the cell is pretrained and then frozen. It applies to the memory family only, where None
            enables it if `embedding` is 0.

    Raises:
        InputError: If a value has the wrong type or is out of range.
    """

    widths: tuple[int, ...] = declare_setting((16,), WIDTHS_CONVERTER)
    hidden: int = declare_setting(4, create_range_converter(0, 256))
    window: int = declare_setting(8, create_range_converter(1, 256))
    steps: int | None = declare_setting(None, create_range_converter(0, 10**7, optional=True))
    checkpoints: int = declare_setting(5, create_range_converter(1, 1000))
    batch: int = declare_setting(4096, create_range_converter(1, 2**20))
    learning_rate: float = declare_setting(0.003, create_range_converter(1e-9, 10.0))
    weight_decay: float = declare_setting(0.0, create_range_converter(0.0, 10.0))
    embedding: int = declare_setting(0, create_range_converter(0, 64))
    embedding_spread: float = declare_setting(0.0, create_range_converter(0.0, 10.0))
    anneal: bool = declare_setting(False, BOOLEAN_CONVERTER)
    activation: Activation = declare_setting("tanh", ACTIVATION_CONVERTER)
    pretrain: bool | None = declare_setting(None, OPTIONAL_BOOLEAN_CONVERTER)


class SettingOverrides(TypedDict, total=False):
    """The settings that `fit` and `study` accept as keywords. A family prefix restricts one to that family."""

    widths: int | Sequence[int]
    hidden: int
    window: int
    steps: int | None
    checkpoints: int
    batch: int
    learning_rate: float
    weight_decay: float
    embedding: int
    embedding_spread: float
    anneal: bool
    activation: Activation
    pretrain: bool | None
    candidates: int
    max_age: float | None
    topology_widths: int | Sequence[int]
    topology_steps: int | None
    topology_checkpoints: int
    topology_batch: int
    topology_learning_rate: float
    topology_weight_decay: float
    topology_embedding: int
    topology_embedding_spread: float
    topology_anneal: bool
    topology_activation: Activation
    memory_widths: int | Sequence[int]
    memory_hidden: int
    memory_window: int
    memory_steps: int | None
    memory_checkpoints: int
    memory_batch: int
    memory_learning_rate: float
    memory_weight_decay: float
    memory_embedding: int
    memory_embedding_spread: float
    memory_anneal: bool
    memory_activation: Activation
    memory_pretrain: bool | None
    actor_widths: int | Sequence[int]
    actor_hidden: int
    actor_window: int
    actor_steps: int | None
    actor_checkpoints: int
    actor_batch: int
    actor_learning_rate: float
    actor_weight_decay: float
    actor_embedding: int
    actor_embedding_spread: float
    actor_anneal: bool
    actor_activation: Activation


@frozen
class Settings:
    """The training settings of every model family.

    Args:
        topology: The settings of the topology family.
        memory: The settings of the memory family.
        actor: The settings of the actor family.
        candidates: The maximum number of candidate actors that a query reads.
        max_age: The seconds without an event after which an actor expires, or None to derive it from the data.

    Raises:
        InputError: If a value is out of range, or `memory.hidden` is 0.
    """

    topology: Training = Training(hidden=0, steps=500)
    memory: Training = Training(steps=250)
    actor: Training = Training(
        widths=(64, 64),
        hidden=8,
        window=3,
        batch=512,
        checkpoints=10,
        learning_rate=0.004,
        embedding=8,
        anneal=True,
        activation="relu",
    )
    candidates: int = declare_setting(4, create_range_converter(1, 16))
    max_age: float | None = declare_setting(None, create_range_converter(1e-9, 1e10, optional=True))

    def __attrs_post_init__(self) -> None:
        if not self.memory.hidden:
            raise InputError("hidden must be at least 1 for the memory arms, got 0; did you mean actor_hidden=0?")

    def changed(self, **changes: object) -> Settings:
        """Return a copy with some settings overridden.

        Args:
            **changes: Values by setting name. `steps=100` applies to every family, and `actor_steps=100` to one.
                A prefixed name takes precedence.

        Returns:
            The updated settings.

        Raises:
            InputError: If a name is unknown or a value is invalid.

        >>> Settings().changed(actor_hidden=16, candidates="2").actor.hidden
        16
        """
        fields = attrs.asdict(self, recurse=False)
        overrides = [(*parse_setting_name(name), value) for name, value in changes.items()]
        for families, option, value in sorted(overrides, key=lambda override: len(override[0]), reverse=True):
            if option in fields:
                fields[option] = value
            else:
                fields |= {family: attrs.evolve(fields[family], **{option: value}) for family in families}
        return Settings(**fields)

    def resolve_for_arm(self, arm: Arm) -> Settings:
        """Return a copy with `arm.settings` applied to the family of `arm`."""
        prefixed_names = {name: f"{arm.like}_{name}" for name in attrs.fields_dict(Training)}
        return self.changed(**{prefixed_names.get(name, name): value for name, value in arm.settings.items()})

    def get_training(self, arm: Arm) -> Training:
        """Return the training settings of `arm`, including its overrides."""
        training: Training = getattr(self.resolve_for_arm(arm), arm.like)
        return training


def parse_setting_name(name: str) -> tuple[Collection[str], str]:
    """Return the families that the setting `name` applies to, and `name` without its family prefix."""
    prefix, _, option = name.partition("_")
    if prefix in FAMILIES and option in attrs.fields_dict(Training):
        return [prefix], option
    valid_names = [key for key in SettingOverrides.__annotations__ if key.partition("_")[0] not in FAMILIES]
    if name not in valid_names:
        raise InputError(f"unknown setting {name!r}; the settings are {', '.join(valid_names)}")
    return FAMILIES, name


def is_option_used(arm: Arm, option: str) -> bool:
    """Return whether the unprefixed setting `option` affects `arm`."""
    return option not in arm.family.unused_settings and (arm.head is None or option not in HEAD_SETTINGS)


def validate_overrides_used(overrides: Mapping[str, object], arms: Collection[Arm]) -> None:
    """Raise `InputError` if one of `overrides` affects none of `arms`."""
    for name in overrides:
        families, option = parse_setting_name(name)
        if not any(arm.like in families and is_option_used(arm, option) for arm in arms):
            labels = ", ".join(dict.fromkeys(arm.label for arm in arms)) or "no learned arm"
            raise InputError(f"the setting {name} has no effect on the selected arms ({labels}): remove it")
