"""What every report is held to. conftest.py applies it to each page that a test writes through a command."""

import html
import pathlib
import re

MOST_WORDS = 250
_FILE = re.compile(r"(?<![\w/=.-])(?:figures/\S+\.pdf|\w+\.(?:csv|parquet)|runs/)(?!\w)")
# These speak of a file as missing, or as one of the study's own, which --out may leave behind.
_OF_OTHER_FILES = re.compile(r"(?i)left out|Too few runs|the study's")


def text_of(markup):
    return html.unescape(re.sub(r"<[^>]*>", " ", markup))


def words_before_picture(page):
    """None if it has no picture."""
    before, found, _ = page.partition("<main>")[2].partition("<img")
    return len(text_of(before).split()) if found else None


def check_page(folder):
    """A picture within the first 250 words, unless no answer has a number; and no mention of a file that is absent."""
    page = pathlib.Path(folder, "report.html").read_text("utf-8")
    if "<footer>Written by geomjax" not in page:
        return
    words = words_before_picture(page)
    if words is None:
        assert '<span class="size"><span>' not in page, "The page has results, but no picture."
    else:
        assert words <= MOST_WORDS, f"The page has {words} words before its first picture."
    for _, markup in re.findall(r"<(p|figcaption|summary|li)\b[^>]*>(.*?)</\1>", page, re.DOTALL):
        if not _OF_OTHER_FILES.search(text := text_of(markup)):
            for name in _FILE.findall(text):
                assert pathlib.Path(folder, name).exists(), f"The page names {name}, which is not there: {text}"
