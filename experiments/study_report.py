"""The public name of a study's report. Loads no JAX."""

from .analyses.translation.report import write_report

__all__ = ["write_report"]
