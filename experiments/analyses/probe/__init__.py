"""Probes on every subset of an encoder's terms."""
