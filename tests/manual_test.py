"""The manual and the help against the code."""

import dataclasses
import re

import pytest
from absl import flags

from docs import reference
from geomjax.experiments import cli
from geomjax.experiments.commands.flag_files import with_flag_files
from geomjax.models import HeadConfig, StackConfig, TransformerConfig
from tests import manual
from tests.tiny_study import ROOT

NAMES = cli._command_names()
TYPED = {"threshold": "0", "closer": "higher"}  # Required flags that take no other text. A zero is not missing.


def flags_of(name):
    flag_values = flags.FlagValues()
    cli._load_command(name).define_flags(flag_values)
    return flag_values


def assert_parses(arguments):
    name, *rest = with_flag_files(argument for argument in arguments if argument[0] not in ".$")
    assert flags_of(name)([name, *rest]) == [name], arguments


def test_the_overview_fits_a_screen_and_groups_every_command(capsys):
    assert cli.run(["--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 100
    assert set(NAMES) <= set(re.findall(r"\w+", "\n".join(lines)))


@pytest.mark.parametrize("name", NAMES)
def test_each_help_has_an_example_that_parses(name):
    examples = manual.command_lines(cli.COMMANDS[name].help)
    assert name in [arguments[0] for arguments in examples]
    for arguments in examples:
        assert_parses(arguments)


@pytest.mark.parametrize("name", NAMES)
def test_required_flags_are_marked_in_the_help_and_asked_for(name, capsys):
    required = [first for first, *_ in cli.COMMANDS[name].alternatives()]
    assert cli.run([name, "--help"]) == 0
    assert sorted(re.findall(r"--(\w+) \(required", capsys.readouterr().out)) == sorted(required)
    for missing in required:
        assert cli.run([name, *(f"--{flag}={TYPED.get(flag, 'x')}" for flag in required if flag != missing)]) == 2
        assert f"--{missing} is missing" in capsys.readouterr().err


def test_a_misspelt_flag_or_command_gets_a_suggestion(capsys):
    assert cli.run(["edit", "--paralel=0"]) == cli.run(["decompoze"]) == 2
    assert re.findall(r"Did you mean:? (\w+)", capsys.readouterr().err) == ["parallel", "decompose"]


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    for _, code in manual.blocks(page):
        for arguments in manual.command_lines(code):
            assert_parses(arguments)
    for file, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def test_the_manual_can_be_read_through():
    """Words are counted as `wc -w` counts them. To add some, take out a repeat."""
    written = [page for page in manual.PAGES if page.name not in reference.PAGES]
    assert sum(len(page.read_text("utf-8").split()) for page in written) < 40_000


def test_the_reference_gives_every_field_of_the_configs():
    page = reference.python_page()
    for config in (StackConfig, HeadConfig, TransformerConfig):
        entry = page.split(f"### {config.__name__}\n")[1].split("###")[0]
        assert re.findall(r"^    (\w+): ", entry, re.MULTILINE) == [field.name for field in dataclasses.fields(config)]


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_generated_reference_is_current(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == reference.PAGES[name](), "run make docs"


def test_the_readme_or_a_page_that_it_links_to_leads_to_every_page():
    def linked(page):
        return set(re.findall(r"\]\((?:docs/)?([a-z-]+\.md)", page.read_text("utf-8")))

    first = linked(ROOT / "README.md")
    assert first.union(*(linked(ROOT / "docs" / name) for name in first)) == {page.name for page in manual.PAGES[1:]}
