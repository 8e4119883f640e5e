"""What the commands of all analyses share."""

from typing import Any


def run(name: str, options: Any) -> None:
    from ..analyses.driver import run_analysis
    from ..analyses.library import analysis_named
    from ..inference import devices

    devices.start(runs=1)
    run_analysis(analysis_named(name), options)
