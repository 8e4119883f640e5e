"""Moved."""

from typing import Any

from ...inference import model as _moved
from ...inference.model import ModelLike, float_type, load  # noqa: F401


class _Moved(type):
    def __call__(cls, checkpoint: Any) -> Any:
        return _moved.Model.of(checkpoint)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _moved.Model)


class Model(metaclass=_Moved):
    pass


def checkpoint_of(model: ModelLike, *, keep_narrow: bool = False) -> _moved.Model:
    return _moved.Model.of(model) if keep_narrow else _moved.Model.of(model).widened()
