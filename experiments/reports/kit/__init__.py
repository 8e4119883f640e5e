"""The report kit: describe a page as data, and `write_page` saves it with its figures.

    figure = Figure("depth", "A caption.", [Curves(table, "layer", series="term", xlabel="layer")])
    blocks = ["A paragraph.", Details("Every layer", [Table(table)])]
    section = Section("Depth", blocks)
    answer = Answer("Does depth help?", verdict(0.3, 0.52), interval(0.41, 0.3, 0.52), "the gain", section=section)
    save_table(table, out / "depth.csv")
    write_page(Page("A title", answers=[answer], picture=figure, sections=[section]), out)

A figure is a list of panels: `Curves`, `Points`, `Intervals` or `HeatMap`. Each is a table and the roles of its
columns, so `write_paper` can draw the same figure for one column and save its numbers, as it turns the page to LaTeX.

Every string is shown as typed: none is read as HTML or as mathematics. Nothing here loads JAX or pyplot.
"""

import lazy_loader

# The names in __init__.pyi are imported when first used, so that training loads no matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
