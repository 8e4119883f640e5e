"""`geomjax edit` and `geomjax evaluate`: a sweep over directional edits, with its measurements, audit and report."""
