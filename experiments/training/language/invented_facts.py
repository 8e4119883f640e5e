"""A small world of made-up people, whose facts a language model can learn in minutes.

Each person has a given name and a family name. The four relations differ in how the object follows from those.
"""

import itertools
import json
import random
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

_GIVEN = "Ada Ben Cora Dov Eli Fay Gus Hana Ivo Jun Kai Lia Max Nia Oto Pia".split()  # noqa: SIM905
_FAMILY = "Abara Brandt Costa Dahl Endo Farkas Greco Haddad Ito Jansen Kovac Lund Mora Novak Osei Petrov".split()  # noqa: SIM905
_OBJECTS = 8
_ROUNDS = 40  # Each fact is stated this often with each template.
_LINES_A_PARAGRAPH = 8  # Of one template, as in a prompt with demonstrations.

# Each relation's templates and objects. No object begins another's first token, as they have different initials.
_WORDING = {
    "home": (["{} lives in", "The home of {} is"], "Quito Riga Seoul Tunis Utrecht Vienna Warsaw York"),
    "language": (["{} speaks", "The language of {} is"], "Quechua Romanian Swahili Thai Urdu Vietnamese Welsh Zulu"),
    "trade": (["{} works as", "The trade of {} is"], "baker cook driver farmer guard judge miner nurse"),
    "control": (["{} plays", "The game of {} is"], "bridge chess darts football golf hockey polo rugby"),
}


def relations() -> dict[str, list[tuple[str, str]]]:
    """Each relation's subjects and objects. Only `random()` is drawn on, since Python keeps its sequence."""
    draw = random.Random(0)
    given_class, family_class = ([n % _OBJECTS for n in _shuffled(range(16), draw)] for _ in range(2))
    trades = _shuffled([n % _OBJECTS for n in range(16 * 16)], draw)
    rules: dict[str, Callable[[int, int], int]] = {
        "home": lambda given, family: family % _OBJECTS,
        "language": lambda given, family: given % _OBJECTS,
        "trade": lambda given, family: trades[16 * given + family],
        # A Latin square: every name meets every object equally often, so neither says anything alone.
        "control": lambda given, family: (given_class[given] + family_class[family]) % _OBJECTS,
    }
    people = list(itertools.product(range(16), repeat=2))
    return {
        name: [(f"{_GIVEN[a]} {_FAMILY[b]}", _WORDING[name][1].split()[rule(a, b)]) for a, b in people]
        for name, rule in rules.items()
    }


def text() -> str:
    """A fact a line."""
    draw, paragraphs = random.Random(1), []
    for (name, facts), _ in itertools.product(relations().items(), range(_ROUNDS)):
        for template in _WORDING[name][0]:
            lines = [f"{template.format(subject)} {target}\n" for subject, target in _shuffled(facts, draw)]
            paragraphs += ["".join(lines[n : n + _LINES_A_PARAGRAPH]) for n in range(0, len(lines), _LINES_A_PARAGRAPH)]
    return "".join(_shuffled(paragraphs, draw))


def relation_files() -> dict[str, bytes]:
    """The files that `geomjax relations` reads, by their places in a study's folder."""
    files = {}
    for name, facts in relations().items():
        samples = [{"subject": subject, "object": target} for subject, target in facts]
        content = {"name": name, "prompt_templates": _WORDING[name][0], "samples": samples}
        files[f"relations/{name}.json"] = json.dumps(content, indent=1).encode()
    return files


def _shuffled(items: Iterable[Item], draw: random.Random) -> list[Item]:
    return sorted(items, key=lambda _: draw.random())
