"""The public name of a study's report. Loads no JAX."""

from .reports.study import write_report

__all__ = ["write_report"]
