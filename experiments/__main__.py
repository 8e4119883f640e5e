"""`python -m geomjax.experiments` is the `geomjax` command. Bazel runs this file as a script, outside its package."""

import importlib

importlib.import_module("geomjax.experiments.cli").main()
