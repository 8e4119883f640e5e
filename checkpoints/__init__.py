"""Weights in and out: Orbax checkpoints, Hugging Face folders and tokenizers."""
