"""`geomjax check`: are results right on these devices, and how fast is training? It needs no data."""
