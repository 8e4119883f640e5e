"""One module per command.

Each has a docstring (a summary line, then an example), `define_flags(flag_values)`, `run(flag_values)`, and
`REQUIRED`: the flags that must be given, among which a tuple asks for any one of its own.
Heavy imports wait until `run`, so that help is quick. Flags never touch absl's global registry.
"""

# As `geomjax --help` lists them. One group gets only its names, so that all fit a screen.
BRIEFLY = "Statistics of any table"
GROUPS = {
    "Many seeds": ("study", "train", "measure", "report", "score", "sweep", "export", "pretrain", "suppress", "check"),
    "One model, or a set of runs": (
        "decompose",
        "heads",
        "dissect",
        "probe",
        "relations",
        "lens",
        "edit",
        "evaluate",
        "compress",
    ),
    BRIEFLY: (
        "correlate",
        "own_run",
        "mean",
        "iqm",
        "compare",
        "improvement",
        "variance",
        "trajectories",
        "seeds",
        "adjust",
    ),
}
# Run again, these go on from what they had saved.
RESUMABLE = (
    "study",
    "train",
    "measure",
    "sweep",
    "pretrain",
    "suppress",
    "decompose",
    "heads",
    "dissect",
    "probe",
    "relations",
    "edit",
    "evaluate",
    "compress",
)
