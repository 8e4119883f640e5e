"""`geomjax similarity` on a real model and its fine-tuning, against an independent implementation."""

import numpy as np
import pandas as pd

import geomjax

BASE = "distilbert/distilbert-base-uncased"


def test_the_golden_values_are_met(shared, downloaded):
    models = [downloaded(BASE), downloaded(f"{BASE}-finetuned-sst-2-english")]
    pairs = geomjax.analyse("similarity", models, input=shared / "golden/sentences.txt", untrained=2, match="heads")[
        "pairs"
    ]
    found = pairs.query("term == 'embedding'").pivot(index="layer", columns="measure", values="value")
    expected = pd.read_csv(shared / "golden/similarity.csv", index_col="layer")
    np.testing.assert_allclose(found[expected.columns], expected, atol=1e-4, rtol=0)
