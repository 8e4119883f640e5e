"""Geometry and quality at every checkpoint of a study, and further scores of its translations."""
