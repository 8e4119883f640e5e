"""What tokenizer_config.json and its older companions add to a vocabulary."""

from typing import Any

from geomjax.errors import InputError

from ..files import ModelFiles
from ..settings import Settings

_FILE = "tokenizer_config.json"


class Options(Settings):
    @classmethod
    def read(cls, files: ModelFiles) -> "Options":
        values = files.json(_FILE, optional=True)
        if "added_tokens_decoder" not in values:
            added = files.json("added_tokens.json", optional=True)
            values |= files.json("special_tokens_map.json", optional=True)
            values["added_tokens_decoder"] = {str(number): {"content": text} for text, number in added.items()}
        return cls(values, _FILE)

    def token(self, role: str, default: str) -> str:
        """The text of a special token, such as "eos"."""
        return _content(self.values.get(f"{role}_token", default))

    def special_tokens(self, **usual: str) -> set[str]:
        """The special tokens of each role, given the family's usual ones, and any others that are named."""
        roles = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
        named = [self.token(role, usual.get(role, "")) for role in roles]
        flagged = [token["content"] for token in self.added_tokens() if token.get("special")]
        extra = [self.values.get(f"{word}_special_tokens", []) for word in ("additional", "extra")]
        listed = [_content(x) for some in extra for x in (some.values() if isinstance(some, dict) else some)]
        return {*named, *flagged, *listed} - {""}

    def added_tokens(self) -> list[dict[str, Any]]:
        """Each with its "id" and "content", and perhaps flags, in the order of their ids."""
        try:
            listed = self.section("added_tokens_decoder").values.items()
            tokens = [token | {"id": int(number), "content": token["content"]} for number, token in listed]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the added tokens in {self.file} should each have an id and a content.") from error
        return sorted(tokens, key=lambda token: token["id"])


def id_of(token: str, ids: dict[str, int]) -> int:
    if token not in ids:
        raise InputError(f"the vocabulary lacks the special token {token}. Check {_FILE}.")
    return ids[token]


def read_ids(files: ModelFiles, file: str) -> dict[str, int]:
    ids = files.json(file)
    for token, number in ids.items():
        if type(number) is not int or number < 0:
            raise InputError(f"{file} gives the token {token!r} the id {number!r}, which is no whole number.")
    return ids


def _content(token: Any) -> str:
    return str(token.get("content", "") if isinstance(token, dict) else token)
