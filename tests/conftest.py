import gc
import importlib.metadata
import os
import pathlib
import shutil

import hypothesis
import pytest

from tests.undrawn import leave_figures_blank, start_no_workers

# Set before JAX starts, so that no test depends on which ran first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")
# The workers have a core each, and threads that wait for one spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tiny models spend their time compiling. `make parity` clears this, to check the code that users run.
_OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false"  # Later versions abort on this flag.
_HAS_THEM = importlib.metadata.version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _OLD_EMITTERS * _HAS_THEM)
# One cache for every worker, every process that a test starts, and every run of the tests. It keeps small programs too.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / ".pytest_cache/compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Tracing takes a third of the time. It is slowed by recording pytest's deep stacks, and by collecting garbage often.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
gc.set_threshold(100_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Figures are blank unless a test is marked `drawing`.

    This is a hook, and no fixture, so that it also holds while the fixtures of a module are made. Every
    report that a test writes is checked too.
    """
    from geomjax.experiments.inference import devices
    from geomjax.experiments.store.results import PAGE, Store
    from tests.page_checks import check_page

    def finish(store, *, unchecked=Store.finish, **facts):
        has_page = (store.results / PAGE).exists()
        unchecked(store, **facts)
        if has_page and store.folder.is_dir() and "://" not in str(store.folder):
            check_page(store.folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "finish", finish)
        patch.setattr(devices, "forget_programs", lambda: None)  # Later tests need them again.
        start_no_workers(patch.setattr)
        if not item.get_closest_marker("drawing"):
            leave_figures_blank(patch.setattr)
        return (yield)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout, which is not part of the repository."""
    folder = pathlib.Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEOMJAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def stored_study(tmp_path):
    """A copy of a tiny measured study in format 1: the runs numbers-s0 and numbers-s1, at steps 20, 40 and 60."""
    return shutil.copytree(pathlib.Path(__file__).parent / "fixtures/study_v1", tmp_path / "study")
