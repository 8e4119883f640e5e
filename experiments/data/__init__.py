"""Readers of users' text, corpora, labels, facts and questions."""
