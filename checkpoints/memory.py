"""Moved."""

import sys

from . import host_memory

sys.modules[__name__] = host_memory
