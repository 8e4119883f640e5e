"""The examples in the manual and in the commands' help."""

import re
import shlex

from tests.tiny_study import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each block of shell or Python, with its language."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def command_lines(text):
    """The arguments of each line that calls geomjax."""
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"\s*geomjax \w+ .*--", line)]
