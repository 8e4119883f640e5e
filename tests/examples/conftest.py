import pytest

from tests.examples import stand_ins


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    stand_ins.write_models(folder)
    stand_ins.write_texts(folder)
    return folder
