import os
import pathlib

import hypothesis
import pytest

# Set before JAX starts, so that no test depends on which ran first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout, which is not part of the repository."""
    folder = pathlib.Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests share compiled programs with the processes that they start, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEOMJAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
