"""Moved."""

from ...inference.terms.request import *  # noqa: F403
