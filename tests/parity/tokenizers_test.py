"""Our tokenizers against those of transformers, on the same files."""

import json
import shutil

import huggingface_hub
import pytest
import sentencepiece
import transformers

from geomjax.checkpoints.huggingface.families import make_plan
from geomjax.checkpoints.huggingface.files import find_files
from geomjax.checkpoints.huggingface.settings import Settings
from geomjax.checkpoints.huggingface.tokenizer import read_tokenizer
from tests.parity.tiny_models import settings_of

TEXTS = [
    "The quick brown fox doesn't jump; it's 3.14159 km away!",
    "Éloïse a mangé une crème brûlée à Zürich.",
    "Кошки и собаки боятся Тома. 東京 🙂",
    "Two  spaces,\ta tab and a\u2028line separator",
    '"Quoted" <b>tags</b> & $5',
    "word " * 600 + "end",
    " spaces at both ends ",
    "",
]
AWKWARD = ["x☃a a ☃ a", "Zoë met Zoë in İzmir, ΟΔΟΣ Straße", "## ##b a_b 한국어 𓀀𓀁 ok"]


def ours(name):
    """The tokenizer alone, so that no weights are needed."""
    files = find_files(name, None)
    settings = Settings(files.json("config.json"))
    return read_tokenizer(files, settings.text("model_type"), make_plan(settings, ()).config)


def assert_alike(name, reference, texts=TEXTS):
    tokenizer = ours(name)
    special = [f"one{token} two {token} three" for token in (reference.mask_token, reference.eos_token) if token]
    expected = reference(texts + special)["input_ids"]
    assert tokenizer.encode(texts + special, source=True) == expected
    for ids in expected[: len(texts)]:
        text = reference.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert tokenizer.decode(ids).split() == text.split()
    if reference.is_fast:
        for text in texts + special + AWKWARD:
            assert_spans_alike(text, tokenizer.spans(text, source=True), reference)
    return tokenizer


def assert_spans_alike(text, spans, reference):
    """Families differ in whether a span holds the space before its token, so only visible characters are compared."""
    encoding = reference(text, return_offsets_mapping=True)
    for token, ours, theirs in zip(encoding.tokens(), spans, encoding["offset_mapping"], strict=True):
        visible = [[place for place in range(*span) if not text[place].isspace()] for span in (ours, theirs)]
        # transformers lends a lone mark of space the first letter of the next word.
        assert visible[0] == ([] if token == "▁" else visible[1]), (text, token)


def copy_of(name, files, folder):
    for file in ["config.json", *files]:
        shutil.copyfile(huggingface_hub.hf_hub_download(name, file), folder / file)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "facebook/bart-large-mnli",
        "openai-community/gpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M",
        "google-t5/t5-small",
        "google/flan-t5-small",
    ],
)
def test_released_tokenizers(downloaded, name):
    assert_alike(name, transformers.AutoTokenizer.from_pretrained(downloaded(name)))


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
        ("google-bert/bert-base-cased", ["vocab.txt", "tokenizer_config.json"]),
        ("openai-community/gpt2", ["vocab.json", "merges.txt"]),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]),
        ("google-t5/t5-small", ["spiece.model"]),
        ("FacebookAI/xlm-roberta-base", ["sentencepiece.bpe.model"]),
    ],
)
def test_folders_without_tokenizer_json(downloaded, name, files, tmp_path):
    assert_alike(copy_of(downloaded(name), files, tmp_path), transformers.AutoTokenizer.from_pretrained(name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("google-bert/bert-base-uncased", {"do_lower_case": False}),
        ("FacebookAI/roberta-base", {"add_prefix_space": True}),
    ],
)
def test_options_override_tokenizer_json(downloaded, name, options, tmp_path):
    copy_of(downloaded(name), ["tokenizer.json"], tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    tokenizer = assert_alike(tmp_path, transformers.AutoTokenizer.from_pretrained(tmp_path))
    assert tokenizer.encode(TEXTS[:1]) != ours(name).encode(TEXTS[:1])


def train_pieces(path, texts, **options):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=file, hard_vocab_limit=False, minloglevel=2, **options
        )
    processor = sentencepiece.SentencePieceProcessor(str(path))
    return processor.id_to_piece(list(range(len(processor))))


def write_config(folder, family, size):
    (folder / "config.json").write_text(json.dumps(settings_of(family) | {"vocab_size": size}))


def test_a_llama_vocabulary_alone(tmp_path):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    train_pieces(tmp_path / "tokenizer.model", TEXTS[:2], vocab_size=350, remove_extra_whitespaces=False, **options)
    write_config(tmp_path, "llama", 350)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    assert_alike(tmp_path, transformers.LlamaTokenizer.from_pretrained(tmp_path))


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("separate", [False, True])
def test_marian(separate, tmp_path):
    source = train_pieces(tmp_path / "source.spm", TEXTS[1:3], vocab_size=80)
    target = train_pieces(tmp_path / "target.spm", [TEXTS[0], TEXTS[4]], vocab_size=80)

    def write_vocabulary(file, pieces):
        ordered = dict.fromkeys(["</s>", "<unk>", "<pad>", ">>fra<<", *sorted(pieces)])
        (tmp_path / file).write_text(json.dumps({piece: number for number, piece in enumerate(ordered)}))

    write_vocabulary("vocab.json", source if separate else source + target)
    write_vocabulary("target_vocab.json", target)
    write_config(tmp_path, "marian", 200)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"separate_vocabs": separate}))
    tokenizer, reference = ours(tmp_path), transformers.MarianTokenizer.from_pretrained(tmp_path)

    texts = [*TEXTS, ">>fra<< crème", ">>xyz<<crème", "a >>fra<< b", "one</s> two <unk>"]
    assert tokenizer.encode(texts, source=True) == reference(texts)["input_ids"]
    targets = reference(text_target=texts)["input_ids"]
    assert tokenizer.encode(texts) == targets
    assert [tokenizer.decode(ids) for ids in targets] == reference.batch_decode(targets, skip_special_tokens=True)
    assert tokenizer.pieces(targets[0]) == reference.convert_ids_to_tokens(targets[0])
