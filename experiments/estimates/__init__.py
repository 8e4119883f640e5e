"""From sums to intervals, over units and over runs."""
