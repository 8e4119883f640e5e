"""From a study's tables to statistics, answers and figures. Nothing here loads JAX."""

from .report import write_report

__all__ = ["write_report"]
