"""Language models on plain text: causal, masked, and causal with a part of attention suppressed."""
