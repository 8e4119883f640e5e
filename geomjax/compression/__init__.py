"""Compression simulated on floating-point weights, and the direction of the error that it causes.

A kernel is [I, O], inputs by outputs: the transpose of the W[out, in] of the papers. Their rows are its columns.
Other axis letters are those of `geomjax.models`.
"""
