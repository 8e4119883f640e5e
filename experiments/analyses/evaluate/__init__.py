"""Scores a decoder-only model, edited or not: perplexity, multiple choice and retrieval, a score for each unit."""
