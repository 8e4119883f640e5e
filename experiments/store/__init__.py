"""Folders of results: their keys, manifest and lock."""
