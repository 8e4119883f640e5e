"""Compression, and the direction of its error."""
