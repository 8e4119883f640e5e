"""Lines of text from files as people save them: plain or gzipped, UTF-8 or UTF-16, with any line ends."""

import contextlib
import gzip
import io
import itertools
import os
import zlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import locate
from ...stats.text_rows import encoding_of

_GZIP_MARK = b"\x1f\x8b"
_NOT_TEXT = "this is not UTF-8 text. Save the file as UTF-8."
_LONGEST_SAMPLE = 10_000
_LONGEST_LINE = 2**28  # Above any corpus that is kept as one line, such as text8.


def read_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """Streams each line with its number, from 1. Only a line feed ends one: U+2028 and the like are text."""
    number = returns = filled = 0
    try:
        with _open_text(locate(path)) as file:
            for number, raw in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
                if len(raw) > _LONGEST_LINE:
                    raise InputError(f"{path}, line {number}: it has over {_LONGEST_LINE:,} characters. Split it.")
                line = raw.removesuffix("\n").rstrip("\r")
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: {_NOT_TEXT}")
                # Real corpora have a stray carriage return here and there, but never more of them than lines.
                returns, filled = returns + line.count("\r"), filled + bool(line)
                if returns > filled:
                    break
                yield number, line
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)  # The object is the block that follows the lines read.
        raise InputError(f"{path}, line {number}: {_NOT_TEXT}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}, line {number + 1}: the file is damaged or cut short ({error}).") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
    if returns and returns >= filled:
        raise InputError(f"{path}: lines end in bare carriage returns. Save it with Unix line ends.")


def opening_lines(path: str | os.PathLike[str], most: int) -> list[str]:
    """A sample from which to tell a file's format. It stops at a fault, which is named if reading gets that far."""
    lines = []
    with contextlib.suppress(InputError):
        for _, line in itertools.islice(read_lines(path), most):
            lines.append(line[:_LONGEST_SAMPLE])
    return lines


def ending(path: str | os.PathLike[str]) -> str:
    """The suffix that names a file's format: .csv, for train.CSV.gz."""
    return os.path.splitext(os.fspath(path).lower().removesuffix(".gz"))[1]


@contextlib.contextmanager
def _open_text(path: epath.Path) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if _first_bytes(raw) == _GZIP_MARK else raw
        yield io.TextIOWrapper(file, encoding_of(_first_bytes(file)), newline="\n")


def _first_bytes(file: Any) -> bytes:
    start = file.read(2)
    file.seek(0)
    return start
