"""The error for tables and arguments that the user can mend."""


class TableError(ValueError):
    """A table or an argument cannot be used. The message names the cause and the mend."""
