"""Drawing takes longer than all the rest of a tiny command. `python -m tests.undrawn` is geomjax with blank figures."""

import io


def leave_figures_blank(set_attribute):
    from geomjax.experiments.reports.kit import style

    set_attribute(style, "render", _blank_figure)
    set_attribute(style, "printed", lambda *_: b"%PDF")


def start_no_workers(set_attribute):
    """The tests keep every core busy already."""
    from geomjax.experiments.reports.kit import parallel

    set_attribute(parallel, "_spare_cores", lambda: 0)


def _blank_figure(figure, medium=None):
    from PIL import Image

    files = {extension: io.BytesIO() for extension in (["png", "pdf"] if figure.for_papers else ["png"])}
    for extension, file in files.items():
        Image.new("RGB", (2, 2)).save(file, extension, creationDate=None, modDate=None)
    return {extension: file.getvalue() for extension, file in files.items()}


if __name__ == "__main__":
    from geomjax.experiments import cli

    leave_figures_blank(setattr)
    start_no_workers(setattr)
    cli.main()
