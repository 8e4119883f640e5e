from .base import Analysis as Analysis
from .base import AnalysisOptions as AnalysisOptions
from .base import Outcome as Outcome
from .base import Unit as Unit
from .base import flag as flag
