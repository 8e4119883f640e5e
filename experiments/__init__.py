"""Commands, corpus readers, studies and reports."""
