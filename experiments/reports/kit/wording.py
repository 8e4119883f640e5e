"""Numbers and lists as they are written in sentences."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import special

MISSING = "–"
YES, NO, TOO_FEW, CANNOT_TELL = "Yes", "No", "Too few runs to tell", "Cannot tell"
RUNS_FAILED = f"{CANNOT_TELL}: runs failed"


def verdict(
    low: float,
    high: float,
    *,
    null: float = 0,
    side: Literal["either", "above", "below"] = "either",
    margin: float = 0,
    units: str = "runs",
) -> str:
    """Whether a value with this interval lies beyond `null`, in plain words.

    A no must be earned: the interval has to rule out every effect as large as `margin`, the least that matters.
    """
    if math.isnan(low) or math.isnan(high):
        return CANNOT_TELL
    # How far beyond the null the value lies, at the least and at the most.
    above, below = (low - null, high - null), (null - high, null - low)
    least, most = {"above": above, "below": below, "either": tuple(map(max, above, below))}[side]
    if least > 0:
        return YES
    return NO if most <= margin else too_few(units)


def too_few(units: str) -> str:
    return TOO_FEW.replace("runs", units)


def overall(verdicts: Sequence[str]) -> str:
    """Whether any of several things is so: Yes, in 2 of 6. It is no only if it is no for all."""
    tones = list(map(tone, verdicts))
    if len(set(verdicts)) == 1:
        return verdicts[0]
    if "yes" in tones:
        return YES if set(tones) == {"yes"} else f"{YES}, in {tones.count('yes'):,} of {len(tones):,}"
    return next((said for said in verdicts if tone(said) != "no"), NO if verdicts else CANNOT_TELL)


def allowing_for_pick(row: Any, among: int, bounds: tuple[float, float] = (-math.inf, math.inf)) -> dict[str, Any]:
    """A row with its 95% t interval widened, by Bonferroni, so that it holds however it was picked among so many.

    Its `n_units` give the degrees of freedom. A row without them is taken to have many.
    """
    df = row.get("n_units", math.inf) - 1
    widening = special.stdtrit(df, 0.025 / among) / special.stdtrit(df, 0.025)
    ends = {end: row["estimate"] + widening * (row[end] - row["estimate"]) for end in ("low", "high")}
    return {**row, **{end: float(np.clip(value, *bounds)) for end, value in ends.items()}}


def any_above(rows: Sequence[Any], nulls: Sequence[float], units: str) -> str:
    """Whether any estimate lies above its null. A yes allows for the pick; a no needs every row, and so does not."""
    lows = [allowing_for_pick(row, len(rows))["low"] for row in rows]
    ends = zip(lows, (row["high"] for row in rows), nulls, strict=True)
    return overall([verdict(low, high, null=null, side="above", units=units) for low, high, null in ends])


def tone(said: str) -> str:
    """The class by which a page colours a verdict: yes, no, open or plain."""
    if said.startswith(("Too few", CANNOT_TELL)):
        return "open"
    return {YES: "yes", NO: "no"}.get(re.split("[,:]", said)[0], "plain")


def number(value: float, digits: int = 2) -> str:
    """A fixed number of decimals, with a true minus sign: −0.31. A missing value is a dash."""
    return MISSING if math.isnan(value) else f"{value:z,.{digits}f}".replace("-", "−")


def interval(estimate: float, low: float, high: float, digits: int = 2) -> str:
    """0.41 [0.30, 0.52], or the estimate alone where it has no interval."""
    if math.isnan(low) or math.isnan(high):
        return number(estimate, digits)
    return f"{number(estimate, digits)} {span(low, high, digits)}"


def span(low: float, high: float, digits: int = 2) -> str:
    """[0.30, 0.52], or a dash."""
    return MISSING if math.isnan(low) or math.isnan(high) else f"[{number(low, digits)}, {number(high, digits)}]"


def covers(results: pd.DataFrame) -> str:
    """A clause on what the intervals of a table from `stats` generalise over."""
    kinds = dict.fromkeys(results.dropna(subset="low")["generalises_over"])
    said = [kind.replace(", these tasks", " of these tasks") for kind in kinds]
    return f"95% intervals are over {', or over '.join(said)}" if said else "there are no intervals"


def survives(row: Any) -> bool:
    """Whether the next-seed interval excludes zero. Only then does a finding "survive a change of seed"."""
    return bool(row["next_low"] > 0 or row["next_high"] < 0)


def interval_of(row: Any, digits: int = 2, *, times: float = 1) -> str:
    """`interval` of a row that has estimate, low and high."""
    return interval(times * row["estimate"], times * row["low"], times * row["high"], digits)


def interval_table(rows: Any, index: list[str], columns: str, say: Callable[[Any], str] | int = 2) -> Any:
    """A wide table of what `say` makes of each row, in the order of `rows`. A number is the digits of `interval_of`."""
    cells: dict[tuple, dict[Any, str]] = {}
    for row in rows.to_dict("records"):
        said = interval_of(row, say) if isinstance(say, int) else say(row)
        cells.setdefault(tuple(row[name] for name in index), {})[row[columns]] = said
    labels = pd.DataFrame(list(cells), columns=pd.Index(index))
    return pd.concat([labels, pd.DataFrame(list(cells.values())).fillna(MISSING)], axis=1)


def percent(share: float) -> str:
    """A share of 1, never rounded to all or none: 61%, 1.4%, over 99%."""
    if math.isnan(share):
        return MISSING
    if 0.995 <= share < 1:
        return "over 99%"
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def percents(shares: Iterable[float]) -> list[str]:
    """Shares of one whole, rounded so that they still sum to 100%."""
    exact = 100 * np.array(list(shares), float)
    if np.isnan(exact).any():
        return [MISSING] * len(exact)
    whole = np.floor(exact)
    whole[np.argsort(whole - exact, kind="stable")[: round(100 - whole.sum())]] += 1
    return [f"{part:.0f}%" for part in whole]


def p_value(p: float, name: str = "p") -> str:
    """p = 0.012, or p < 0.001."""
    return f"{name} < 0.001" if p < 0.001 else f"{name} = {number(p, 3 if p < 0.1 else 2)}"


def p_cell(p: float) -> str:
    """0.012, or < 0.001."""
    return "< 0.001" if p < 0.001 else number(p, 3)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def count(n: int, noun: str, plural: str | None = None) -> str:
    """1 run, or 3 runs."""
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"


def join(items: Iterable[object], most: int = 8) -> str:
    """a, b and c. Items past the first `most` are only counted."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)
