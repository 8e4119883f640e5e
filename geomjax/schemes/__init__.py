"""The built-in schemes. Each is a few rules for the ledger, and touches no model code."""

from geomjax.errors import InputError
from geomjax.ledger import Scheme
from geomjax.lookup import find_by_name
from geomjax.schemes.components import Components
from geomjax.schemes.sublayer import Sublayer
from geomjax.schemes.tokens import PerToken, PerTokenSecant
from geomjax.schemes.tokenwise import Tokenwise

__all__ = ["Components", "PerToken", "Sublayer", "Tokenwise", "find_scheme"]

_BY_NAME: dict[str, Scheme] = {
    "sublayer": Sublayer(),
    "tokenwise": Tokenwise(),
    "tokenwise_fixed_gate": Tokenwise(fixed_gate=True),
    "tokens": PerToken(),
    "tokens_fixed_gate": PerToken(fixed_gate=True),
    "tokens_secant": PerTokenSecant(),
    "components": Components(),
    "heads": Components(per_head=True),
    "experts": Components(per_expert=True),
}


def find_scheme(scheme: str | Scheme) -> Scheme:
    """A scheme as it is, by its built-in name, or from an importable `module:attribute`."""
    if isinstance(scheme, Scheme):
        return scheme
    found = find_by_name("scheme", scheme, _BY_NAME)
    found = found() if isinstance(found, type) else found
    if not isinstance(found, Scheme):
        raise InputError(f"{scheme} is not a geomjax.ledger.Scheme.")
    return found
