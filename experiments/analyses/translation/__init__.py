"""Further quality scores for a measured study: COMET, or those of any other tool."""
