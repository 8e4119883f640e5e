"""Models that stand in for names, and pages that are not drawn."""

from geomjax.checkpoints import references, twins
from geomjax.experiments.analyses import driver


def serve(patch, model_of):
    """From now on, a name that is no study or table loads as `model_of(name)`."""
    patch.setattr(references, "load_pretrained", lambda name, **_: model_of(name))
    patch.setattr(twins, "sample_weight", lambda *_: 0)  # All alike, so each is then compared whole.


def skip_drawing(patch):
    """Drawing takes longer than all the rest."""

    def write_page(page, out):
        (out / "report.html").write_text(page.title)
        return out / "report.html"

    patch.setattr(driver, "write_page", write_page)


def overruled(usual, flags):
    """The usual flags, less those that `flags` give again, and then `flags`. An input may be named only once."""
    given = {flag.partition("=")[0] for flag in flags}
    return [*(flag for flag in usual if flag.partition("=")[0] not in given), *flags]
