"""Directional decomposition (arXiv 2609.15975): the parts of an update along and across the vector that it updates."""
