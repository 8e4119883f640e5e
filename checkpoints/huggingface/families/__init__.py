"""Each family translates config.json into our config, and names where our weights are stored."""

from collections.abc import Callable, Collection

from geomjax.errors import InputError

from ..plan import Contents, Conversion
from ..settings import Settings
from .bart import bart, m2m_100, marian, mbart
from .bert import bert, distilbert, roberta
from .classifiers import ARCHITECTURES, with_classifier
from .gpt import gpt2, gpt_neox, gptj
from .llama import gemma3, gemma3_text, llama, mistral, qwen2, qwen3, qwen3_moe
from .t5 import mt5, t5

_BY_MODEL_TYPE: dict[str, Callable[[Settings, Contents], Conversion]] = {
    "bart": bart,
    "bert": bert,
    "distilbert": distilbert,
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "gpt2": gpt2,
    "gpt_neox": gpt_neox,
    "gptj": gptj,
    "llama": llama,
    "m2m_100": m2m_100,
    "marian": marian,
    "mbart": mbart,
    "mistral": mistral,
    "mt5": mt5,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "roberta": roberta,
    "t5": t5,
    "xlm-roberta": roberta,
}
_LANGUAGE_MODELS = (
    "LM",
    "LMHeadModel",
    "DoubleHeadsModel",
    "MTModel",
    "ForPreTraining",
    "ForConditionalGeneration",
)


def make_plan(settings: Settings, names: Collection[str]) -> Conversion:
    """The tensors' `names` decide only what head the model has."""
    model_type = settings.text("model_type")
    if model_type not in _BY_MODEL_TYPE:
        raise InputError(f"its family, {model_type}, is not one that geomjax knows: {', '.join(_BY_MODEL_TYPE)}.")
    if any(name.startswith("AutoModel") for name in settings.section("auto_map").values):
        raise InputError("config.json has an auto_map, so the model is defined by code, which geomjax never runs.")
    settings.require(quantization_config=None, pruned_heads={}, add_cross_attention=False)
    architecture = "".join(map(str, settings.items("architectures")[:1]))
    if architecture.endswith(_LANGUAGE_MODELS):
        contents = Contents(names, "language_model")
    else:
        contents = Contents(names, "task" if "For" in architecture else "base")
    plan = _BY_MODEL_TYPE[model_type](settings, contents)
    per_token = next((each for ending, each in ARCHITECTURES.items() if architecture.endswith(ending)), None)
    return plan if per_token is None else with_classifier(plan, settings, per_token)
