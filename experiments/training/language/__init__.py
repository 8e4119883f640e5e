"""The study of suppression: plain text, its windows, and a decoder-only model in several variants."""
