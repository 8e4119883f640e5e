"""Linear relation decoding (Hernandez and others, 2024)."""
