"""What the changelog says has changed in a released table, worked out from that table alone."""

import numpy as np
from scipy.special import expit, logit

# The tables of shares for one model, by command.
SHARES = {("probe", "scores"), ("relations", "screening"), ("relations", "variants"), ("relations", "relations")}


def allowing_for_skew(table):
    """Each t interval, joined with the same interval on the logit scale."""
    share = table.estimate
    half = np.fmax(share - table.low, table.high - share)  # One end may have been cut at 0 or 1.
    on_logits = half / (share * (1 - share))
    low, high = expit(logit(share) - on_logits), expit(logit(share) + on_logits)
    return table.assign(low=np.fmin(table.low, low), high=np.fmax(table.high, high))
