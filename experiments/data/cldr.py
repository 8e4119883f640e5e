"""The built-in corpus: phrases composed from Unicode CLDR, through Babel, in a language and in English."""

import datetime
import functools
import random
from collections.abc import Callable

import babel
from babel import dates, lists, units

from geomjax.errors import InputError

PHRASES = 6000

_PLACES = (
    "AR AT AU BE BG BR CA CH CL CN CU DE DK EE EG ES FI FR GE GR HR HU IE IN IS IT JP KE LT LV MA MX NO NZ PE PL "
    "PT RO RS SE"
)
_UNITS = (
    *("length-meter", "length-kilometer", "length-centimeter", "length-mile", "length-foot", "length-inch"),
    *("mass-gram", "mass-kilogram", "mass-pound", "volume-liter", "volume-gallon", "area-hectare"),
    *("power-watt", "electric-volt", "digital-byte", "digital-megabyte", "speed-kilometer-per-hour"),
)
_DURATIONS = ("year", "month", "week", "day", "hour", "minute", "second")

Phrase = Callable[[babel.Locale], str]


@functools.cache
def phrases(language: str) -> tuple[tuple[str, str], ...]:
    """The same pairs at every call, for one version of Babel."""
    try:
        locale, english = babel.Locale.parse(language), babel.Locale("en")
    except (babel.UnknownLocaleError, ValueError) as error:
        raise InputError(f"CLDR has no language {language!r}. Use a code such as cldr:ru.") from error
    draw, pairs = random.Random(language), []
    for _ in range(PHRASES):
        parts = [draw.choice(_KINDS)(draw) for _ in range(draw.choice((1, 1, 2)))]
        source, target = ("; ".join(part(side) for part in parts) for side in (locale, english))
        pairs.append((source, target))
    return tuple(pairs)


def _date(draw: random.Random) -> Phrase:
    day = datetime.date(2010, 1, 1) + datetime.timedelta(draw.randrange(20 * 365))
    style = draw.choice(("long", "full"))
    return lambda locale: dates.format_date(day, style, locale)


def _duration(draw: random.Random) -> Phrase:
    first = draw.randrange(len(_DURATIONS) - 1)
    amounts = [(draw.randint(1, 11), f"duration-{unit}") for unit in _DURATIONS[first : first + 2]]
    return lambda locale: " ".join(units.format_unit(amount, unit, locale=locale) for amount, unit in amounts)


def _relative_time(draw: random.Random) -> Phrase:
    unit, seconds = draw.choice(dates.TIMEDELTA_UNITS)
    offset = seconds * draw.randint(1, 30) * draw.choice((-1, 1))
    # Babel takes the largest unit whose count reaches the threshold, or else the granularity.
    return lambda locale: dates.format_timedelta(offset, unit, 100, add_direction=True, locale=locale)  # pyright: ignore[reportArgumentType]


def _quantities(draw: random.Random) -> Phrase:
    amounts = [(draw.randint(1, 30), unit) for unit in draw.sample(_UNITS, draw.randint(1, 2))]
    return lambda locale: lists.format_list(
        [units.format_unit(amount, unit, locale=locale) for amount, unit in amounts], locale=locale
    )


def _places(draw: random.Random) -> Phrase:
    codes, style = draw.sample(_PLACES.split(), draw.randint(1, 3)), draw.choice(("standard", "or"))
    return lambda locale: lists.format_list([locale.territories.get(code, code) for code in codes], style, locale)


_KINDS = (_date, _duration, _relative_time, _quantities, _places)
