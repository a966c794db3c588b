"""When a recording began: from its metadata, or from the name that its recorder gave it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from earmark.errors import EarmarkError

_STAMP = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)(?:[-_$T ]| at |/)?"
    r"(\d\d)[-_.:h]?(\d\d)[-_.:m]?(\d\d)(?:\.\d+)?(Z(?![a-z])|[+]\d\d:?\d\d|-\d\d:\d\d)?(?!\d)"
)
_AUDIOMOTH = re.compile(r"Recorded at (\d\d:\d\d:\d\d \d\d/\d\d/\d{4}) \((UTC[^)]*)\)")
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?(\d\d))?", re.IGNORECASE)


def find_zone(name: str) -> tzinfo:
    """From a name such as Europe/Vienna or UTC, or an offset such as +02:00."""
    if name.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if (match := _OFFSET.fullmatch(name)) and int(match[2]) < 23:
        size = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(size if match[1] == "+" else -size)
    spelt = {key.lower(): key for key in available_timezones()}
    if (key := name.lower().replace(" ", "_")) not in spelt:
        raise EarmarkError(f"There is no time zone {name!r}. Write Europe/Vienna, UTC or +02:00.")
    return ZoneInfo(spelt[key])


def parse_start(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text.strip())
    raise EarmarkError(f"Write the start {text!r} as 2026-03-14T02:10, or 2026-03-14T02:10+01:00.")


def from_name(name: str) -> datetime | None:
    """The first date and time in the file's own name, or else in its whole path."""
    for text in (name.rpartition("/")[2], name):
        for match in _STAMP.finditer(text):
            with suppress(ValueError):
                year, month, day, hour, minute, second = map(int, match.groups()[:6])
                zone = find_zone(match[7]) if match[7] else None
                return datetime(year, month, day, hour, minute, second, tzinfo=zone)
    return None


def from_tags(tags: Mapping[str, str]) -> datetime | None:
    """AudioMoth's comment, Broadcast WAV's date and time, or a phone's creation time."""
    with suppress(ValueError):
        if match := _AUDIOMOTH.search(tags.get("comment", "")):
            moment = datetime.strptime(match[1], "%H:%M:%S %d/%m/%Y")
            return moment.replace(tzinfo=find_zone(match[2]))
    created, date = tags.get("creation_time", ""), tags.get("date", "")
    for text in (
        tags.get("com.apple.quicktime.creationdate", ""),
        created,
        f"{date} {created}".strip(),
    ):
        found = from_name(re.sub(r"(?<=:\d\d)([+-]\d\d)(\d\d)$", r"\1:\2", text))
        if found and found.year > 1970:
            return found
    return None


def start_of(name: str, tags: Mapping[str, str]) -> datetime | None:
    """Metadata often has the zone, but a copy's may be the time of copying.

    So where there are both, it counts only if it is the name's time in some zone.
    """
    named, tagged = from_name(name), from_tags(tags)
    if named and tagged and not named.tzinfo:
        apart = abs((named - tagged.replace(tzinfo=None)).total_seconds())
        return tagged if apart <= 14 * 3600 and (apart + 2) % 900 <= 4 else named
    return named or tagged
