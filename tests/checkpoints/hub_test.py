"""The real client library against a mock of the Hub on loopback."""

import hashlib
import http.server
import json
import re
import shutil
import socket
import threading
import types

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from geomjax.checkpoints import load_pretrained
from geomjax.checkpoints.huggingface.files import hub_commit
from geomjax.errors import InputError
from geomjax.experiments import cli
from tests.checkpoints.tiny_gpt2 import random_tensors, write_model
from tests.stand_ins import skip_drawing

OLD, NEW = "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.state, self.path.partition("?")[0]
        listing = re.fullmatch(r"/api/models/someone/tiny(?:/revision/(.+))?", path)
        file = re.fullmatch(r"/someone/tiny/resolve/([^/]+)/(.+)", path)
        if status := hub.refusals.get("listing" if listing else file and file[2]):
            return self.answer(status, b"", {"Retry-After": "77"})
        revision = (listing or file or [None, "none"])[1] or "main"
        commit = hub.branches.get(revision, revision)
        if commit not in hub.folders:
            return self.answer(404, b"", {})
        if listing:
            hub.listings += 1
            files = [{"rfilename": one.name} for one in hub.folders[commit].iterdir()]
            hub.branches |= hub.moves
            return self.answer(200, json.dumps({"id": "someone/tiny", "sha": commit, "siblings": files}).encode(), {})
        content = (hub.folders[commit] / file[2]).read_bytes()
        hub.fetched[file[2]] = revision
        self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One model at two commits, each in two formats. `moves` is applied to the branches after each listing."""
    folders = {commit: write_model(tmp_path / commit, random_tensors(n)) for n, commit in enumerate((OLD, NEW))}
    for folder in folders.values():
        (folder / "pytorch_model.bin").touch()

    def point_at(port):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )

    def unplug():
        with socket.socket() as spare:
            spare.bind(("127.0.0.1", 0))
            point_at(spare.getsockname()[1])

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    branches = {"main": OLD, "step8": NEW}
    server.state = types.SimpleNamespace(
        folders=folders, branches=branches, moves={}, refusals={}, fetched={}, listings=0, unplug=unplug
    )
    point_at(server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http, "time", types.SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.state
    server.shutdown()
    server.server_close()


def seed_of(checkpoint):
    table = checkpoint.params["params"]["decoder"]["token_embedding"]
    return [np.array_equal(table, random_tensors(n)["transformer.wte.weight"]) for n in (0, 1)].index(True)


def test_only_the_files_needed_are_fetched_and_at_one_commit_though_the_branch_moves(hub):
    hub.moves = {"main": NEW}
    checkpoint = load_pretrained("someone/tiny")
    assert hub.fetched == dict.fromkeys(["config.json", "vocab.json", "merges.txt", "model.safetensors"], OLD)
    assert (checkpoint.origin["commit"], seed_of(checkpoint), hub.listings) == (OLD, 0, 1)
    assert seed_of(load_pretrained("someone/tiny")) == 1


def test_a_model_too_large_is_refused_before_its_download(hub):
    write_model(hub.folders[OLD], vocab_size=2**31 - 1, n_embd=2**14)
    with pytest.raises(InputError, match="GiB is free"):
        load_pretrained("someone/tiny")
    assert list(hub.fetched) == ["config.json"]


def test_shards_that_would_fill_the_disk_are_refused_before_any_is_downloaded(hub, tmp_path, monkeypatch):
    folder, tensors = hub.folders[OLD], random_tensors(0)
    shard_of = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        safetensors.numpy.save_file({name: x for name, x in tensors.items() if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    disk = types.SimpleNamespace(free=sum(path.stat().st_size for path in folder.glob("part-*")) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)

    with pytest.raises(InputError, match=r"its weights need .* MiB is free\. Set HF_HOME"):
        load_pretrained("someone/tiny")
    assert not list((tmp_path / "cache").rglob("part-*"))
    disk.free += 1
    assert seed_of(load_pretrained("someone/tiny")) == 0
    disk.free = 0
    assert seed_of(load_pretrained("someone/tiny")) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda hub, _: hub.unplug(), "cannot be reached .* Check the network"),
        (lambda hub, _: hub.refusals.update(listing=429), "rate limit .* Wait 77 seconds"),
        (lambda hub, _: hub.refusals.update(listing=503), r"error \(HTTP 503\)"),
        (lambda _, patch: patch.setattr(constants, "HF_HUB_OFFLINE", True), "HF_HUB_OFFLINE"),
    ],
)
def test_without_the_hub_only_earlier_downloads_load(hub, monkeypatch, fault, message):
    load_pretrained("someone/tiny", revision="step8")
    fault(hub, monkeypatch)
    with pytest.raises(InputError, match=f"cannot load someone/tiny: .*{message}"):
        load_pretrained("someone/tiny")
    earlier = load_pretrained("someone/tiny", revision="step8")
    assert (earlier.origin["commit"], seed_of(earlier)) == (NEW, 1)
    assert (hub_commit("someone/tiny", "step8"), hub_commit("someone/tiny", None)) == (NEW, None)


def test_a_rate_limit_in_mid_download_is_no_dead_network(hub):
    hub.refusals["model.safetensors"] = 429
    with pytest.raises(InputError, match=r"model\.safetensors did not download: .*rate limit"):
        load_pretrained("someone/tiny")


def test_an_unknown_revision_is_named(hub):
    with pytest.raises(InputError, match="no such model with a revision step9"):
        load_pretrained("someone/tiny", revision="step9")


def test_commands_record_the_commit_that_they_read(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_drawing(monkeypatch)
    (tmp_path / "text.txt").write_text("a b\n")
    (tmp_path / "models.csv").write_text("task,run,step,model\nt,a,1,someone/tiny\n")
    hub.moves = {"main": NEW}
    assert cli.run(["measure", "--study=study", "--models=models.csv", "--test=text.txt", "--scheme=sublayer"]) == 0
    assert json.loads((tmp_path / "study/measurements/a-0000001.json").read_text())["commit"] == OLD
    assert set(hub.fetched.values()) == {OLD}
    assert cli.run(["decompose", "--model=someone/tiny", "--input=text.txt", "--out=out", "--heat_maps=0"]) == 0
    assert json.loads((tmp_path / "out/manifest.json").read_text())["commit"] == NEW
