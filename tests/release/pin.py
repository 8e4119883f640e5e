"""Pins a release: its public names and flags, and a small folder from each command, finished and stopped half way.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/pin.py tests/fixtures/release_v2

That wrote release_v2.json and release_v2.tar.xz at commit 0e4ba47, and release_v1 is from commit 4303f34. Never write
those again: they stand for the programs and folders that users have kept.
"""

import contextlib
import importlib
import inspect
import json
import os
import pathlib
import re
import shlex
import shutil
import sys
import tarfile
import tempfile

from absl import flags

FIXTURES = pathlib.Path(__file__).resolve().parents[1] / "fixtures"
_TEXT = "--input=results_v1/scored.txt --windows=4"
_TINY = "--flagfile=study_v1.flags --seeds=1 --steps=4 --checkpoint_every=2 --max_test_pairs=4"
_MODELLING = (
    "--input=counting.txt --holdout_one_in=8 --max_test_lines=8 --vocabulary=40 --context=16 --width=16 --layers=1 "
    "--heads=2 --feed_forward=16 --batch_size=4 --warmup_steps=2 --decay=constant"
)
# By the name of each folder, which begins with its command: the flags, and the file before whose writing it is stopped.
COMMANDS = {
    "export": ("--study=study_v1 --run=numbers-s0", None),
    "export-early": ("--study=study_v1 --run=numbers-s0 --step=20", None),
    "decompose": ("--model=study_v1 --run=numbers-s0 --input=pairs.tsv --per_token --heat_maps=1", "shares.csv"),
    "dissect": ("--model=study_v1 --run=numbers-s0 --input=sources.txt", "rank.csv"),
    "probe": (
        "--model=study_v1 --run=numbers-s0 --task=labels --input=words.conll --trials=1 --epochs=1 --seeds=2",
        "tuning.csv",
    ),
    "lens": ("--model=suppression_v1 --run=none-s0 --prompt=one", "lens.csv"),
    "evaluate": (f"--model=suppression_v1 --run=none-s0 {_TEXT}", "parts.parquet"),
    "edit": (f"--model=suppression_v1 --run=none-s0 {_TEXT} --site=attention --audit_windows=2", "parts.parquet"),
    "compress": (f"--model=suppression_v1 --run=none-s0 {_TEXT} --methods=rtn3,rtn2", "errors.parquet"),
    "relations": (
        "--model=planted --relation=results_v1/planted.json --trials=2 --examples=4 --ranks=0,99 --betas=0",
        "trial1-outcomes.parquet",
    ),
    "measure": ("--models=models.csv --test=pairs.tsv --scheme=sublayer", "a-0000002.json"),
    "study": (f"{_TINY} --scheme=sublayer", "numbers-s0-0000004.json"),
    "suppress": ("--flagfile=suppression_v1.flags --variants=none,value --seeds=1 --steps=4", "training.csv"),
    "sweep": (f"{_TINY} --scheme=sublayer --nosentences --grid=dropout=0,0.2", "sweep_quality.csv"),
    "heads": ("--model=suppression_v1 --run=value-s0 --input=prompts.jsonl --methods=direct,zero", "heads.csv"),
    "pretrain": (f"{_MODELLING} --objective=masked --seeds=2 --steps=4 --checkpoint_every=2", "text-s1-0000004.json"),
    "evaluate-runs": (f"--model=suppression_v1 --run=none-s0,none-s1,value-s0,value-s1 {_TEXT}", "by_run.csv"),
    "decompose-runs": ("--model=study_v1 --run=all --input=pairs.tsv --heat_maps=0", "by_run.csv"),
}


def arguments(name, folder):
    command = name.partition("-")[0]
    return [command, *shlex.split(COMMANDS[name][0]), f"--{'study' if command == 'measure' else 'out'}={folder}"]


def train_own_task(out, **options):
    from tests import own_task

    return own_task.train(out, **{"seeds": 2, "steps": 4, "checkpoint_every": 2} | options)


def link_fixtures(folder):
    for path in FIXTURES.iterdir():
        (folder / path.name).symlink_to(path)


def flags_of_commands():
    """Each command's flags, with their defaults."""
    from geomjax.experiments import cli

    commands = {}
    for name in cli._command_names():
        flag_values = flags.FlagValues()
        cli._load_command(name).define_flags(flag_values)
        commands[name] = {flag: flag_values[flag].default for flag in flag_values}
    return commands


def parameters_of(function):
    with contextlib.suppress(TypeError, ValueError):
        return [[one.name, one.kind.name] for one in inspect.signature(function).parameters.values()]
    return []


def returned_classes():
    import geomjax

    model = geomjax.load(FIXTURES / "study_v1", run="numbers-s0")
    return {"Model": type(model), "Result": type(model.decompose("ena", "one"))}


def public_interface(api_page):
    """Each command's flags, and each public name's parameters and attributes."""
    import geomjax

    modules = re.findall(r"^## (geomjax\.[\w.]+)$", api_page.read_text("utf-8"), re.MULTILINE)
    found = {
        f"{module}:{name}": getattr(importlib.import_module(module), name)
        for module in modules
        for name in importlib.import_module(module).__all__
    }
    found |= {"geomjax:load": geomjax.load, **returned_classes()}
    for name, kind in list(found.items()):
        if inspect.isclass(kind):
            found |= {f"{name}.{member}": value for member, value in vars(kind).items() if member[0] != "_"}
    return {"flags": flags_of_commands(), "names": {name: parameters_of(value) for name, value in found.items()}}


def write_inputs():
    pairs = pathlib.Path("numbers.tsv").read_text().splitlines()[:30]
    sources = [pair.split("\t")[0] for pair in pairs]
    pathlib.Path("pairs.tsv").write_text("\n".join(pairs[:8]))
    pathlib.Path("sources.txt").write_text("\n".join(sources))
    labelled = ("".join(f"{word}\t{len(word) % 2}\n" for word in source.split()) for source in sources)
    pathlib.Path("words.conll").write_text("\n".join(labelled))
    pathlib.Path("models.csv").write_text("task,run,step,model\nt,a,1,finished/export-early\nt,a,2,finished/export\n")
    prompts = [{"text": text, "answer": "e", "versus": "t"} for text in ("one two", "two one", "six ten one")]
    pathlib.Path("prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))


def _write_folders():
    from geomjax.checkpoints import references
    from geomjax.experiments import cli
    from geomjax.experiments.reports.kit import style
    from tests.experiments.planted_relation import planted

    style.render = lambda *_: {"png": (FIXTURES.parents[1] / "docs/figures/heads-direct.png").read_bytes()}
    load, replace, watched = references.load_pretrained, os.replace, {}
    references.load_pretrained = lambda name, **more: planted() if name == "planted" else load(name, **more)

    def copy_before(source, target):
        """A copy made now is what a kill would have left."""
        if os.path.basename(target) == watched.get("file"):
            name, watched["file"] = watched["command"], None
            shutil.copytree(f"finished/{name}", f"stopped/{name}", ignore=shutil.ignore_patterns(".holder"))
        replace(source, target)

    os.replace = copy_before
    for command, (_, file) in COMMANDS.items():
        watched.update(command=command, file=file)
        assert cli.run(arguments(command, f"finished/{command}")) == 0
        assert watched["file"] is None, command
    train_own_task("finished/own")


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    import geomjax

    stem = pathlib.Path(sys.argv[1]).resolve()
    interface = public_interface(pathlib.Path(geomjax.__file__).parents[1] / "docs/python.md")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        link_fixtures(pathlib.Path())
        write_inputs()
        _write_folders()
        for marker in pathlib.Path().rglob("commit_success.txt"):  # Orbax writes the folder's whole path there.
            marker.write_text(marker.read_text().replace(f"{scratch}/", ""))
        with tarfile.open(stem.with_suffix(".tar.xz"), "w:xz") as archive:
            for path in sorted(pathlib.Path().iterdir()):
                if not path.is_symlink():
                    archive.add(path, filter=_anonymous)
    lines = [
        f'"{kind}": {{\n' + ",\n".join(json.dumps({k: v})[1:-1] for k, v in entries.items()) + "\n}"
        for kind, entries in interface.items()
    ]
    stem.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
