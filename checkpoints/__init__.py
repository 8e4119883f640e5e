"""Weights in and out: Orbax checkpoints, Hugging Face folders and tokenizers."""

from .bundle import Checkpoint, Tokenizer
from .huggingface.loading import load_pretrained

__all__ = ["Checkpoint", "Tokenizer", "load_pretrained"]
