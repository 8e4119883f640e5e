import tarfile

import pytest

from tests.release import pin


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    """The folders that each release stored, under v1/ and v2/, with their inputs. Copy one before changing it."""
    folder = tmp_path_factory.mktemp("releases")
    for release in ("v1", "v2"):
        with tarfile.open(pin.FIXTURES / f"release_{release}.tar.xz") as file:
            file.extractall(folder / release, filter="data")
    # This table lists one model at two steps, which it now has to say.
    rows = ["task,run,step,model,shared_weights", "t,a,1,finished/export,no", "t,a,2,finished/export,yes"]
    (folder / "v1/models.csv").write_text("\n".join(rows))
    return folder
