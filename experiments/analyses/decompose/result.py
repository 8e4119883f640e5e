"""Moved."""

from ...inference.terms.result import *  # noqa: F403
