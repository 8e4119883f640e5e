"""The direction that a corpus suggests, where its columns are named only by language."""

import dataclasses
from collections.abc import Sequence

from geomjax.errors import InputError

from .columns import UnknownDirectionError
from .corpus import CorpusFile


def languages_in_order(name: str) -> Sequence[str]:
    """The languages that head a file's two columns, if nothing says which is the source. Otherwise none."""
    try:
        next(dataclasses.replace(CorpusFile.parse(name), columns=()).pairs(), None)
    except InputError as error:
        return error.languages if isinstance(error, UnknownDirectionError) else ()
    return ()
