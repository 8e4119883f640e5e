"""Moved."""

from ...inference.terms.preparing import *  # noqa: F403
