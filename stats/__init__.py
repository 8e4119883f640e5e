"""Correlations and intervals that name what they generalise over. NumPy, SciPy and pandas only."""
