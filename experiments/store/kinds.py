"""Names that a study stores, and that the trainer, the analyses and the reports all read."""

TRANSLATION, LANGUAGE_MODEL = "trained study", "language-model study"  # A manifest's `kind`.
PRETRAINING, OWN_TASK, FINETUNING = "pretraining study", "own task", "fine-tuning study"
# What a fine-tuning learns. Each names its one task, which enters the random keys.
SENTENCES, WORDS, TEXT, TRANSLATIONS = "sentences", "words", "text", "translations"
BARRIERS = "barriers.csv"  # Of a study of forks.
MAIN_SET = "test"  # The name of the evaluation set whose tables lie in the study's own folder.
VARIANTS = ("none", "residual", "value", "gated")  # What a language model may be trained to suppress.
DIRECTIONAL = "directional"  # Named among the schemes, though it splits updates and not embeddings.
