"""Why a section has no data: the file that lacks it, and the command that makes it."""

import shlex

from ....store.folders import MEASURING_AFRESH
from ....store.kinds import LANGUAGE_MODEL
from .study import Study


def geometry(study: Study) -> str:
    return f"the study has no geometry.csv. {_measure(study)} writes it"


def scores(study: Study) -> str:
    return f"the study has no scores in quality.csv. {_measure(study)} writes them"


def corpus_tables(study: Study) -> str | None:
    """None if the study has both geometry and scores."""
    if study.geometry.empty:
        return geometry(study)
    return scores(study) if study.score is None else None


def sentences(study: Study) -> str:
    reason = "the study has no scored sentences in sentences/"
    if study.manifest.get("kind") == LANGUAGE_MODEL:
        return f"{reason}. geomjax suppress measures running text; geomjax measure --models scores single sentences"
    afresh = f". {MEASURING_AFRESH.removesuffix('.')}" if (study.folder / "measurements").exists() else ""
    return f"{reason}. {_measure(study)} --sentences writes them{afresh}"


def both_decodings(study: Study) -> str:
    if study.geometry.empty:
        return geometry(study)
    return f"geometry.csv does not have both decodings. {_measure(study)} writes both for translation models"


def seeds(need: str) -> str:
    return f"geometry.csv lacks {need}. geomjax study with a higher --seeds adds runs to a study"


def _measure(study: Study) -> str:
    return f"geomjax measure --study={shlex.quote(str(study.folder))}"
