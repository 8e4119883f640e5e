"""The error for input that the user can mend."""


class InputError(ValueError):
    """Bad input. The message names the cause and the mend, and the command line prints nothing else."""
