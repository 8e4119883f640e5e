"""Moved."""

from ...inference.terms.texts import *  # noqa: F403
