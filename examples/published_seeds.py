"""A variance report of others' checkpoints: does each term's share of the last layer depend on the seed?

python examples/published_seeds.py --out=out/shares --input=sentences.txt \\
    --model=EleutherAI/pythia-70m-seed1 --model=EleutherAI/pythia-70m-seed2 --model=EleutherAI/pythia-70m-seed3
python examples/published_seeds.py --out=out/shares --input=sentences.txt --table=checkpoints.csv
"""

import pathlib
from typing import Any

import pandas as pd
from absl import app, flags

import geomjax

OUT = flags.DEFINE_string("out", None, "The report's folder.", required=True)
INPUT = flags.DEFINE_string("input", None, "A file with a sentence a line.", required=True)
MODELS = flags.DEFINE_multi_string("model", None, "A Hub name or a folder, for each seed.")
TABLE = flags.DEFINE_string("table", None, "Or a table of checkpoints, with the columns task, run, step and model.")
flags.mark_flags_as_mutual_exclusive([MODELS, TABLE], required=True)


def main(_: list[str]) -> None:
    lines = pathlib.Path(INPUT.value).read_text("utf-8-sig").split("\n")
    sentences = [line.strip() for line in lines if line.strip()]

    def shares(model: Any) -> pd.DataFrame:
        """Each term's importance, averaged over all tokens. The importances of a token sum to 1."""
        tokens = pd.concat([result.to_frame() for result in model.decompose(sentences)])
        last = tokens.query("indicator == 'importance' and layer == layer.max()")
        return last.groupby("term", as_index=False).agg(share=("value", "mean"))

    table = geomjax.load_runs(TABLE.value or MODELS.value).measure(shares)
    print(geomjax.variance_report(table, value="share", by="term", out=OUT.value))


if __name__ == "__main__":
    app.run(main)
