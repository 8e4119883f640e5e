"""One module per command.

Each has a docstring (a summary line, then an example), `define_flags(flag_values)` and `run(flag_values)`.
Heavy imports wait until `run`, so that help is quick. Flags never touch absl's global registry.
"""
