"""`geomjax attribute`: traces the answers to a corpus to their words, and tests whether that is faithful."""
