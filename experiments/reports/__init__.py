"""The report kit, the variance report and the study's report. Nothing here loads JAX."""
