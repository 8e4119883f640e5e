"""Every name and flag in the manual of commit 0e4ba47 still works."""

import importlib
import json

import pytest

import geomjax
from tests.release import pin

PINNED = json.loads((pin.FIXTURES / "release_v2.json").read_text())
# The pin lists all that a public class had. The manual showed none of these members.
NOT_SHOWN = {
    "Analysis": "run",
    "AnalysisOptions": "choices choosing",
    "Branch": "hidden by_expert",
    "Checkpoint": "dtype",
    "Intervention": "within",
    "Replace": "visit",
    "StackConfig": "groups",
    "Stream": "dtype array_type dim_str dtypes dims index_variadic",
    "Terms": "dtype array_type dim_str dtypes dims index_variadic",
    "Transformer": "always_scan widens setup resume read_prefix decode_state held_logit encode read_source "
    "project_source decode_step parent name scope",
    "TransformerConfig": "last_stack",
}
# Users are given these, and never construct them.
GIVEN = "Branch Decomposition Heads Hypotheses Layout Lens Model Rescaling Result Slots State Update Values Weights"
# The manual showed these too, which the pin lacks: their parameters by place, and those by name only.
FRONT_DOOR = {
    "train": (
        "config data loss",
        "out seeds steps optimiser checkpoint_every tasks batch_size dropout conditions evaluate extra_params "
        "vocabulary vary checkpoint_start checkpoints_per_decade keep_every tensorboard run_mapping runs_at_once "
        "verify",
    ),
    "load_runs": ("source", "runs steps revision dtype"),
    "analyse": ("analysis model", "out"),
    "variance_report": ("table", "value run task along by out runs bounds difference paper"),
}


def assert_takes(function, parameters, name):
    now = pin.parameters_of(function)
    by_place = [one for one in parameters if one[1].startswith("POSITIONAL")]
    assert now[: len(by_place)] == by_place, name
    by_name = {one[0] for one in parameters if one[1] == "KEYWORD_ONLY"}
    assert by_name <= {one[0] for one in now}, name


def test_every_released_flag_has_its_default():
    now = pin.flags_of_commands()
    for command, flags in PINNED["flags"].items():
        assert flags.items() <= now[command].items(), command


def test_every_released_name_takes_its_arguments():
    returned = pin.returned_classes()
    for name, parameters in PINNED["names"].items():
        module, _, path = name.rpartition(":")
        owner, _, member = path.partition(".")
        if member and member in NOT_SHOWN.get(owner, "").split():
            continue
        found = getattr(importlib.import_module(module), owner) if module else returned[owner]
        if member in getattr(found, "__dataclass_fields__", ()):
            continue
        if member:
            assert_takes(getattr(found, member), parameters, name)
        elif owner not in GIVEN.split():
            assert_takes(found, parameters, name)


@pytest.mark.parametrize("name", FRONT_DOOR)
def test_the_front_door_takes_its_arguments(name):
    by_place, by_name = (names.split() for names in FRONT_DOOR[name])
    parameters = [[one, "POSITIONAL_OR_KEYWORD"] for one in by_place] + [[one, "KEYWORD_ONLY"] for one in by_name]
    assert_takes(getattr(geomjax, name), parameters, name)
