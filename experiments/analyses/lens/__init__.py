"""The attribute lens and the logit lens, as a page."""
