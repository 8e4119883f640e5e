"""The .npz files that Marian itself writes, with their settings and vocabularies."""
