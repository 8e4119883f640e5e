"""Users' names for things, made safe as parts of file names."""

import urllib.parse


def file_name(text: str) -> str:
    """Letters of any script stay as they are. `urllib.parse.unquote` gives the text back."""
    return "".join(char if char.isalnum() else urllib.parse.quote(char, safe="") for char in text)
