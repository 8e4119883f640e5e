"""The translation study: parallel corpora, their vocabularies and batches, and the Marian model."""
