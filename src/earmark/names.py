"""What recordings and labels are called, and when two spellings mean the same one."""

import difflib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from earmark.errors import EarmarkError, some

# What a folder is searched for. A file given by name may have any extension.
AUDIO_SUFFIXES = frozenset(
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .avi .bwf .caf .flac .m4a .m4b .m4v .mka .mkv "
    ".mov .mp2 .mp3 .mp4 .mpeg .mpg .mts .oga .ogg .ogv .opus .rf64 .w64 .wav .wave .webm .wma "
    ".wmv .wv".split()
)
# DCASE puts a Y before the id of a YouTube clip, but not in every file.
_YOUTUBE_MARK = re.compile(r"(?<![^/])Y(?=[\w-]{11}_[\d.]+_[\d.]+$)")


def files_under(folder: Path, suffixes: Collection[str]) -> Iterator[tuple[str, Path]]:
    """Each file with one of `suffixes`, by its name within `folder`. Hidden ones are left out."""
    seen = set()

    def refuse(error: OSError) -> None:
        raise error

    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        if (real := here.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        prefix = "".join(f"{part}/" for part in here.relative_to(folder).parts)
        for name in sorted(files):
            if not name.startswith(".") and name[name.rfind(".") :].lower() in suffixes:
                yield prefix + name, here / name


def find_recordings(inputs: Iterable[str | os.PathLike[str]]) -> dict[str, Path]:
    return find_files(inputs, AUDIO_SUFFIXES, "audio files, such as .wav, .flac or .mp3")


def find_files(
    inputs: Iterable[str | os.PathLike[str]], suffixes: Collection[str], kind: str
) -> dict[str, Path]:
    """Name each file by its path within the folder given, or by its own name if it was given.

    Where names would collide, as much more of the path is kept as tells them apart.
    """
    found: dict[Path, tuple[int, Path]] = {}  # How many parts to keep, and the path as given.
    for given in map(Path, inputs):
        files = list(files_under(given, suffixes)) if given.is_dir() else [("", given)]
        if not files:
            raise EarmarkError(f"{given} holds no {kind}.")
        for name, path in files:
            found.setdefault(Path(os.path.abspath(path)), (name.count("/") + 1, path))  # noqa: PTH100
    while True:
        names = {full: "/".join(full.parts[1:][-keep:]) for full, (keep, _) in found.items()}
        counts = Counter(names.values())
        clashes = [full for full, name in names.items() if counts[name] > 1]
        if not any(found[full][0] < len(full.parts) for full in clashes):
            # Two drives can hold the same path. Then the name is all of it.
            names |= {full: full.as_posix() for full in clashes}
            return {name: found[full][1] for full, name in names.items()}
        found |= {full: (found[full][0] + 1, found[full][1]) for full in clashes}


def without_audio_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and dot + suffix.lower() in AUDIO_SUFFIXES else name


def has_audio_suffix(name: str) -> bool:
    return without_audio_suffix(name) != name


def output_stems(names: Iterable[str]) -> dict[str, str]:
    """For each recording, a relative path for its own output files, without an extension.

    No two are alike, even on a disk that ignores letter case, and none leaves its folder.
    """
    safe = {name: "/".join(_parts(name)).replace(":", "_") or "audio" for name in names}
    counts = Counter(folded(without_audio_suffix(path)) for path in safe.values())
    stems, taken = {}, set()
    for name, path in safe.items():
        short = without_audio_suffix(path)
        stem = base = short if counts[folded(short)] == 1 else path
        copy = 1
        while folded(stem) in taken:
            copy += 1
            stem = f"{base}~{copy}"
        taken.add(folded(stem))
        stems[name] = stem
    return stems


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().casefold()


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def match_recordings(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Pair the names that two files give the same recordings, where that is unambiguous.

    Exact names pair first, then those that differ in slashes, extension or letter case, then
    those where one path is the end of the other.
    """
    pairs: dict[str, str] = {}
    left, right = list(ours), list(theirs)
    forms: list[Callable[[str], str]] = [
        str,
        lambda name: "/".join(_parts(name)),
        lambda name: without_audio_suffix("/".join(_parts(name))),
        lambda name: folded(_YOUTUBE_MARK.sub("", without_audio_suffix("/".join(_parts(name))))),
    ]
    for form, by_ending in [*((form, False) for form in forms), (forms[-1], True)]:
        if not (left and right):
            break
        links = _links(left, right, form, by_ending)
        uses = Counter(other for others in links.values() for other in others)
        for name, others in links.items():
            if len(others) == 1 and uses[other := next(iter(others))] == 1:
                pairs[name] = other
        paired = set(pairs.values())
        left = [name for name in left if name not in pairs]
        right = [name for name in right if name not in paired]
    return pairs


def pair_names(labelled: Collection[str], files: Collection[str]) -> dict[str, str]:
    """As `match_recordings`, and then across parallel folders such as labels/ and audio/."""
    pairs = match_recordings(labelled, files)
    for short in (lambda n: n.partition("/")[2] or n, lambda n: n.rpartition("/")[2]):
        sides = []
        for names, taken in ((labelled, set(pairs)), (files, set(pairs.values()))):
            uses = Counter(short(name) for name in names)
            sides.append({short(n): n for n in names if uses[short(n)] == 1 and n not in taken})
        pairs |= {sides[0][a]: sides[1][b] for a, b in match_recordings(*sides).items()}
    return pairs


def _links(
    left: list[str], right: list[str], form: Callable[[str], str], by_ending: bool
) -> dict[str, set[str]]:
    """Up to a few candidates for each name: two already show that it is ambiguous."""
    whole, within = defaultdict(list), defaultdict(list)
    for other in right:
        whole[key := form(other)].append(other)
        for ending in _endings(key) if by_ending else ():
            within[ending].append(other)
    links = {}
    for name in left:
        links[name] = set(whole[key := form(name)][:2])
        if by_ending:
            links[name].update(within[key][:2], *(whole[ending][:2] for ending in _endings(key)))
    return links


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(1, len(parts))]


def match_labels(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """Pair labels that differ at most in letter case and outer spaces.

    A side that has two such spellings is ambiguous, unless the other side has both as well.
    """
    spellings: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, labels in enumerate((ours, theirs)):
        for label in labels:
            spellings[folded(label)][side].append(label)
    pairs: dict[str, str] = {}
    for mine, other in spellings.values():
        if sorted(mine) == sorted(other):
            pairs |= {label: label for label in mine}
        elif len(mine) == len(other) == 1:
            pairs[mine[0]] = other[0]
        elif mine and max(len(mine), len(other)) > 1:
            raise EarmarkError(
                f"One file uses both spellings {some(mine if mine[1:] else other)}. "
                "Spell them alike if they are one class, or name them apart in both files."
            )
    return pairs


def twin_spellings(labels: Iterable[str]) -> list[str]:
    """The labels that differ from another only in letter case or outer spaces."""
    distinct = dict.fromkeys(labels)
    counts = Counter(map(folded, distinct))
    return [label for label in distinct if counts[folded(label)] > 1]


def refuse_twins(labels: Iterable[str], where: object) -> None:
    if twins := twin_spellings(labels):
        raise EarmarkError(
            f"{where} uses the spellings {some(twins)}. Spell them alike if they are one class, "
            "or name them further apart."
        )


def pick_labels(wanted: str | Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """The `known` labels that a user asked for, in any letter case.

    One string is a list with commas between, in which a label may hold commas of its own.
    """
    spelt = {folded(label).replace("_", " "): label for label in known}

    def find(text: str) -> str | None:
        return text if text in known else spelt.get(folded(text).replace("_", " "))

    picked = []
    for item in [wanted] if isinstance(wanted, str) else wanted:
        parts = item.split(",") if isinstance(wanted, str) else [item]
        while parts:
            joined = ((n, find(",".join(parts[:n]))) for n in range(len(parts), 0, -1))
            count, label = next((pair for pair in joined if pair[1]), (1, None))
            if label:
                picked.append(label)
            elif parts[0].strip():
                close = difflib.get_close_matches(folded(parts[0]), spelt, 3)
                close += [key for key in spelt if folded(parts[0]) in key and key not in close]
                hint = f"Did you mean {some(spelt[key] for key in close)}?" if close else ""
                raise EarmarkError(
                    f"There is no label {parts[0].strip()!r}. "
                    + (hint or f"The labels are {some(known, 60)}.")
                )
            parts = parts[count:]
    if not picked:
        raise EarmarkError("The list of labels is empty. Name at least one.")
    return tuple(dict.fromkeys(picked))
