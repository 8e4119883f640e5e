"""`geomjax ablate`: what a translation model loses without a head."""
