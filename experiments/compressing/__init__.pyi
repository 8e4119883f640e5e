from .library import compress as compress
from .library import load_compressed as load_compressed
from .library import split_errors as split_errors
