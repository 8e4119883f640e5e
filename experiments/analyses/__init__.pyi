from .base import Analysis as Analysis
from .base import AnalysisOptions as AnalysisOptions
from .base import flag as flag
