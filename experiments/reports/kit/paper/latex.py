"""Text as LaTeX that prints it, with no package and under any engine; and how wide it will be."""

import re
import unicodedata

_MATHS = {
    word[0]: word[1:]  # Each word is a character, and then its LaTeX.
    for word in r"""−- << >> || ≤\le ≥\ge ±\pm ×\times ÷\div ·\cdot ‖\| →\to ←\gets ≈\approx ≠\ne ∞\infty ²^2 ³^3
    α\alpha β\beta γ\gamma δ\delta ε\varepsilon λ\lambda μ\mu ρ\rho σ\sigma τ\tau Δ\Delta Σ\Sigma""".split()  # noqa: SIM905
}
_SIGNS = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"${{{maths}}}$" for char, maths in _MATHS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "▁": r"\textvisiblespace{}",  # SentencePiece's mark for a space.
    "[": "{[}",  # At the start of a row, these two would be read as options of the row before.
    "*": "{*}",
}
# LaTeX reads these as they are, with its default fonts: printable ASCII, punctuation and most Latin letters.
_NATIVE = " -~–—…‘’“”À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ-ăĆ-ďĒ-ėĚ-ĥĨ-ĭİıĴ-ķĹ-ľŁ-ňŌ-ťŨ-űŴ-žȘ-ț"
_FOREIGN = f"[^{_NATIVE}{''.join(_MATHS)}▁]"
# Doubled, the last three would merge into a dash or a quotation mark.
_SPECIAL = re.compile(rf"[{re.escape(''.join(_SIGNS))}]|{_FOREIGN}|-(?=-)|'(?=')|,(?=,)")
# pdfLaTeX stops at a character that it has no font for, and the other engines drop it. Its code point is safer.
_ANY_CHARACTER = (
    r"\providecommand{\geomjaxchar}[2]{\ifnum\ifdefined\Umathchar\iffontchar\font"
    '"#2 1'
    r"\else0\fi\else0\fi=1 #1\else$\langle$#2$\rangle$\fi}"
)
_LONGEST_UNBROKEN = 16  # Characters.


def escaped(text: str) -> str:
    """Prints as typed. A long word, such as a path or a digest, may be broken at the end of a line."""
    words = unicodedata.normalize("NFC", text).split()
    return " ".join(r"\allowbreak{}".join(_SPECIAL.sub(_latex, piece) for piece in _pieces(word)) for word in words)


def _pieces(word: str) -> list[str]:
    """The parts between which a line may break: after a separator, and never within a number."""
    most = _LONGEST_UNBROKEN
    if re.fullmatch(r"[\d.,\[\]%−+e-]+", word) or width(word) <= most / 2:
        return [word]
    parts = re.findall(r"[^_/|=+-]*[_/|=+-]+|[^_/|=+-]+", word)
    step = most if word.isascii() else 4
    return [part[start : start + step] for part in parts for start in range(0, len(part), step)]


def width(text: str) -> float:
    """In ems, erring wide, for Computer Modern. Times is narrower."""
    return sum(map(_width_of, unicodedata.normalize("NFC", text)))


def document_part(body: str) -> str:
    """A file to `\\input`, which defines what it needs."""
    definitions = [_ANY_CHARACTER + "%"] if r"\geomjaxchar" in body else []
    return "\n".join(["% Written by geomjax, and replaced with each report. Edit a copy.", *definitions, body, ""])


def floating(kind: str, body: list[str], *, is_wide: bool) -> str:
    """A figure or table, in one column or across both."""
    name = f"{kind}*" if is_wide else kind
    return "\n".join([rf"\begin{{{name}}}[tbp]", r"\centering", *body, rf"\end{{{name}}}"])


def captioned(caption: str, label: str) -> str:
    return rf"\caption{{{escaped(caption)}}}\label{{{label}}}"


def _latex(special: re.Match[str]) -> str:
    char = special[0]
    if char in "-',":
        return char + "{}"
    return _SIGNS.get(char) or rf"\geomjaxchar{{{char if char.isprintable() else ''}}}{{{ord(char):04X}}}"


def _width_of(char: str) -> float:
    if re.match(_FOREIGN, char):
        return 3.2
    if char in " .,:;'![]|()fijlrst-_":
        return 0.37
    return 0.85 if char.isupper() or char in "mw%&@#+=…—" or char in _MATHS else 0.55
