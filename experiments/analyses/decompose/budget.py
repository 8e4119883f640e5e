"""Moved."""

from ...inference.terms.budget import *  # noqa: F403
