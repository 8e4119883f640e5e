"""Moved."""

from ...inference.terms.splitting import *  # noqa: F403
