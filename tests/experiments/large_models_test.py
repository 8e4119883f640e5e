"""Weights in bfloat16, and weights split among devices."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import geomjax
from geomjax.checkpoints import export_marian
from geomjax.checkpoints.huggingface import conversion
from geomjax.errors import InputError
from tests.random_run import SOURCES, TARGETS, random_run
from tests.tiny_study import ROOT, finish, start, table

PAIR = SOURCES[0], TARGETS[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "marian"
    export_marian(random_run(), folder)
    return folder


@pytest.mark.parametrize("scheme", ["sublayer", "tokenwise"])
def test_bfloat16_rounds_the_weights_and_nothing_else(folder, scheme):
    narrow = geomjax.load(folder, dtype="bfloat16")
    assert {str(x.dtype) for x in jax.tree.leaves(narrow.checkpoint.params)} == {"bfloat16"}
    found, rounded, exact = (
        model.decompose(*PAIR, scheme=scheme, vectors=True)
        for model in (narrow, narrow.widened(), geomjax.load(folder))
    )
    assert found.vectors.dtype == np.float32
    assert found.error.max() < 1e-5
    np.testing.assert_allclose(found.vectors, rounded.vectors, atol=1e-5)
    assert 1e-4 < np.abs(found.vectors - exact.vectors).max() < 0.5


def test_weights_that_will_not_fit_are_refused_before_they_are_read(folder, monkeypatch):
    monkeypatch.setattr(conversion, "free_memory", lambda: 1000)
    with pytest.raises(InputError, match=r"its weights need .* GiB in float32.*bfloat16"):
        geomjax.load(folder)


@pytest.mark.cluster
def test_weights_sharded_over_four_devices_give_the_same_terms(folder, tmp_path):
    code = f"""
import geomjax, jax, numpy as np
model = geomjax.load({str(folder)!r}, shard=True)
weights = jax.tree.leaves(model.checkpoint.params)
np.savez(
    {str(tmp_path / "found.npz")!r},
    share=sum(x.addressable_shards[0].data.size for x in weights) / sum(x.size for x in weights),
    vectors=model.decompose(*{PAIR!r}, scheme="tokenwise", vectors=True).vectors,
)"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    found = np.load(tmp_path / "found.npz")
    assert 0.25 <= found["share"] < 0.3
    expected = geomjax.load(folder).decompose(*PAIR, scheme="tokenwise", vectors=True).vectors
    np.testing.assert_allclose(found["vectors"], expected, atol=1e-5)

    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in zip(SOURCES, TARGETS, strict=False)))
    command = ["decompose", f"--model={folder}", f"--input={tmp_path / 'pairs.tsv'}", "--heat_maps=0"]
    finish(start(*command, f"--out={tmp_path / 'whole'}"))
    finish(start(*command, f"--out={tmp_path / 'sharded'}", "--shard", devices=4))
    np.testing.assert_allclose(*(table(tmp_path / name, "geometry").value for name in ("whole", "sharded")), atol=1e-5)
