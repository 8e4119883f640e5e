"""Text in, named terms out: what `geomjax.load` returns, and the work of `geomjax decompose`."""
