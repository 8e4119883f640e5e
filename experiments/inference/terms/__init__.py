"""From texts to their terms: what `Model.decompose`, `Model.attribute` and the command `decompose` share."""
