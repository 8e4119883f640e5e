import huggingface_hub
import pytest
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def downloaded():
    """Returns a model's name on the Hub, or skips the test where the Hub will not serve it."""

    def check(name):
        try:
            huggingface_hub.hf_hub_download(name, "config.json")
        except OSError as error:
            pytest.skip(f"{name} will not download: {type(error).__name__}")
        return name

    return check
