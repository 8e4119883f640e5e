"""A task of the user's own: `geomjax.train`."""
