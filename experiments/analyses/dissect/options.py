"""What `geomjax dissect` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import FORMATS, SeveralModels, flag

RUNNING_TEXT = "Cut each line into sentences, and keep those of 10 to 45 words."
BATCH_SIZE = "The most sentences at a time."
SAMPLED = "A larger set is sampled; 0 takes all."


@dataclasses.dataclass(frozen=True, kw_only=True)
class DissectOptions(SeveralModels):
    input: str = flag("", f"A sentence a line. Blank lines are skipped. {FORMATS}", file=True)
    running_text: bool = flag(False, RUNNING_TEXT)
    sentences: int = flag(600, f"The most sentences. {SAMPLED}", least=0)
    seed: int = flag(0, "Chooses the sample, the held-out sentences and the resamples.", least=0)
    batch_size: int = flag(32, BATCH_SIZE, least=1, decides=False)
