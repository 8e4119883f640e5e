"""The translation study: corpora, training of many runs, and measurement of their checkpoints."""
