"""The validation of settings, and the parsing of arm labels."""

import pytest

from tinymesh.fold import Arm, InputError, Settings
from tinymesh.fold.config.arms import ArmLabel, parse_arm_label
from tinymesh.fold.config.settings import validate_overrides_used


@pytest.mark.parametrize(
    ("name", "value"),
    [("stepz", 1), ("steps", -1), ("hidden", 10**6), ("actor_widths", (0,)), ("batch", 1.5), ("pretrain", "maybe")],
)
def test_invalid_setting_is_named_in_the_error(name, value):
    with pytest.raises(InputError, match=name.removeprefix("actor_")):
        Settings().changed(**{name: value})


@pytest.mark.parametrize(("value", "expected"), [("false", False), (True, True), ("None", None)])
def test_pretrain_accepts_a_boolean_or_none(value, expected):
    assert Settings().changed(memory_pretrain=value).memory.pretrain is expected


@pytest.mark.parametrize("label", ["topology/true", "actor/true"])
def test_pretrain_is_rejected_without_a_memory_arm(label):
    with pytest.raises(InputError, match="pretrain has no effect"):
        validate_overrides_used({"pretrain": False}, [Arm.from_label(label)])


@pytest.mark.parametrize(
    ("label", "expected", "role"),
    [
        ("plan", ArmLabel("plan"), "baseline"),
        ("topology/true", ArmLabel("topology", "true"), "incumbent"),
        ("topology/self", ArmLabel("topology", "self"), "control"),
        ("memory/node_local", ArmLabel("memory", "node_local"), "challenger"),
        ("actor/memoryless", ArmLabel("actor", "memoryless"), "control"),
        ("user/ridge", ArmLabel("user", "ridge"), "challenger"),
        ("user/ridge/permuted", ArmLabel("user/ridge", "permuted"), "control"),
    ],
)
def test_arm_label_round_trips_and_has_a_role(label, expected, role):
    assert parse_arm_label(label) == expected
    assert str(expected) == label
    assert expected.role == role
