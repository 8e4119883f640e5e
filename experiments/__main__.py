"""`python -m geomjax.experiments` is the `geomjax` command."""

from .cli import main

main()
