"""Weights in and out: Orbax checkpoints, Hugging Face folders and tokenizers."""

from .bundle import Checkpoint, Tokenizer
from .huggingface.export import export_marian
from .huggingface.loading import load_pretrained
from .operators import load_operator, save_operator

__all__ = ["Checkpoint", "Tokenizer", "export_marian", "load_operator", "load_pretrained", "save_operator"]
