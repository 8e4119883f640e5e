"""BUILD and pyproject.toml against the real files and imports."""

import ast
import graphlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import tomllib

import pytest

from tests.faults import FAULTS
from tests.tiny_study import ROOT

FOLDERS = {"core": "geomjax", "stats": "stats", "checkpoints": "checkpoints", "experiments": "experiments"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def package_of(path):
    return ".".join(["geomjax", *path.parent.relative_to(ROOT).parts]).replace("geomjax.geomjax", "geomjax")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package_of(path))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports(folder):
    return (name for path in (ROOT / folder).rglob("*.py") for name in imports_of(path))


@pytest.mark.parametrize("target", FOLDERS)
def test_build_declares_exactly_the_folders_that_are_imported(target):
    calls = [node.value for node in ast.parse((ROOT / "BUILD").read_text()).body]
    rules = [{keyword.arg: keyword.value for keyword in call.keywords} for call in calls]
    (rule,) = (rule for rule in rules if "name" in rule and rule["name"].value == target)
    ours = {[*name.split("."), ""][1] for name in imports(FOLDERS[target]) if name.split(".")[0] == "geomjax"}
    imported = {name if name in FOLDERS else "core" for name in ours} - {target}
    assert set(ast.literal_eval(rule["deps"]) if "deps" in rule else []) == {f":{name}" for name in imported}
    assert ast.literal_eval(rule["srcs"].args[0]) == [f"{FOLDERS[target]}/**/*.py"]
    patterns = ast.literal_eval(rule["data"].args[0]) if "data" in rule else []
    others = {path for path in (ROOT / FOLDERS[target]).rglob("[!.]*.*") if path.suffix not in (".py", ".pyc")}
    assert {path for pattern in patterns for path in ROOT.glob(pattern)} == others


# From the bottom. Commands and re-exports are above them all.
ORDER = ["options", "conditions", "store", "estimates", "data", "reports", "inference", "analyses", "training"]
LEVELS = {name: level for level, name in enumerate(ORDER)}


def imports_between_files():
    """Each module of ours, and those that it imports, at any depth of its code."""
    paths = [path for folder in FOLDERS.values() for path in (ROOT / folder).rglob("*.py")]
    modules = {f"{package_of(path)}.{path.stem}".removesuffix(".__init__"): path for path in paths}
    graph = {}
    for module, path in modules.items():
        names = imports_of(path)
        graph[module] = {name if name in modules else name.rpartition(".")[0] for name in names} & set(modules)
    return {module: used - {module} for module, used in graph.items()}


def test_no_import_goes_round_in_a_circle():
    graph = imports_between_files()
    assert "geomjax.experiments.store.results" in graph["geomjax.experiments.analyses.driver"]
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_run_one_way():
    def level(module):
        parts = module.split(".")
        return LEVELS.get(parts[2], len(ORDER)) if parts[1:2] == ["experiments"] and len(parts) > 2 else -1

    pairs = [(module, used) for module, names in imports_between_files().items() for used in names]
    assert [(module, used) for module, used in pairs if level(used) > level(module)] == []


def test_only_the_store_deletes_results():
    """The others remove a lock, a damaged cache, and a group of runs that saved nothing."""
    paths = (ROOT / "experiments").rglob("*.py")
    deleting = {path.name for path in paths if re.search(r"\.(unlink|rmtree|rmdir)\(", path.read_text("utf-8"))}
    assert deleting == {"results.py", "upgrade.py", "folders.py", "cache.py", "groups.py"}


def test_the_wheel_lists_every_package():
    found = {package_of(path) for folder in FOLDERS.values() for path in (ROOT / folder).rglob("*.py")}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == found


def test_every_imported_library_is_a_dependency():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    declared, providers = (
        set(map(plain, PROJECT["project"]["dependencies"])),
        importlib.metadata.packages_distributions(),
    )
    tops = {name.split(".")[0] for folder in FOLDERS.values() for name in imports(folder)}
    outside = tops - {"geomjax", "lm_eval", *sys.stdlib_module_names}  # That extra has a module of its own.
    assert {top for top in outside if not declared & set(map(plain, providers.get(top, [])))} == set()


def test_help_loads_nothing_heavy_and_defines_no_global_flag():
    code = """
import sys
from absl import flags
from geomjax.experiments import cli
before = set(flags.FLAGS)
assert cli.run(["--help"]) == 0
assert all(cli.run([name, "--help"]) == 0 for name in cli._command_names())
assert set(flags.FLAGS) == before
assert not {"jax", "pandas", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--checkpoint_every" in done.stdout


def test_every_planted_fault_still_has_its_place():
    assert [fault.what for fault in FAULTS if (ROOT / fault.file).read_text("utf-8").count(fault.right) != 1] == []
