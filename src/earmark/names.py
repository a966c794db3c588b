"""What recordings and labels are called, and when two spellings mean the same one."""

import difflib
import ntpath
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from earmark.errors import EarmarkError, some

# What a folder is searched for. A file given by name may have any extension.
AUDIO_SUFFIXES = frozenset(
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .avi .bwf .caf .flac .m4a .m4b .m4v .mka .mkv "
    ".mov .mp2 .mp3 .mp4 .mpeg .mpg .mts .oga .ogg .ogv .opus .rf64 .w64 .wav .wave .webm .wma "
    ".wmv .wv".split()
)
# AudioSet calls a clip `video_30000`. DCASE and others call it `Yvideo_30.000_40.000` and the like.
_YOUTUBE_CLIP = re.compile(
    r"(?<![^/])Y?(?P<video>[\w-]{11})_"
    r"(?:(?P<ms>0|[1-9]\d*0000)(?:_[1-9]\d*0000)?|(?P<seconds>\d{1,6}(?:\.\d+)?)_\d+\.\d+)$"
)
# Words in a folder's name that say what kind of file it holds, and not which recordings.
_ROLE = re.compile(
    r"(label|annotation|selection|table|event|mark|reference|detection|score|textgrid|transcript|"
    r"audio|recording|sound|clip|file|wav|wave|flac|mp3)s?|"
    r"meta|metadata|raven|audacity|elan|txt|csv|tsv|json|jams|data|raw|"
)
# Beside such a word, these say what kind of label it is. Alone, they may describe the sounds.
_LABEL_KINDS = {"soft", "hard", "strong", "weak"}


# Finding files, and naming them and their outputs.


def files_under(folder: Path, suffixes: Collection[str]) -> Iterator[tuple[str, Path]]:
    """Yield the name within `folder` and the path of each file that has one of `suffixes`.

    Hidden files are left out. So are pipes and devices, which could block a reader for ever.
    """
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
            if name.startswith(".") or name[name.rfind(".") :].lower() not in suffixes:
                continue
            path = here / name
            if path.is_file() or not path.exists():  # A broken link is a file that is missing.
                yield prefix + name, path


def find_recordings(inputs: Iterable[str | os.PathLike[str]]) -> dict[str, Path]:
    """Find the audio in the files and folders that a user gave, and name each recording."""
    search = partial(files_under, suffixes=AUDIO_SUFFIXES)
    return name_files(inputs, search, "audio files, such as .wav, .flac or .mp3")


def recording_beside(path: Path) -> Path | None:
    """Find an audio file with the same name but for its extension."""
    suffixes = sorted([*AUDIO_SUFFIXES, *map(str.upper, AUDIO_SUFFIXES)], reverse=True)
    return next(filter(Path.is_file, map(path.with_suffix, suffixes)), None)


def name_files(
    inputs: Iterable[str | os.PathLike[str]],
    search: Callable[[Path], Iterable[tuple[str, Path]]],
    kind: str,
) -> dict[str, Path]:
    """Name each file by its path within the folder given, or by its own name if it was given.

    Where names would collide, as much more of the path is kept as tells them apart.
    """
    found: dict[str, Path] = {}  # By absolute path, the path as it was given.
    least: dict[str, int] = {}
    for given in map(Path, inputs):
        files = list(search(given)) if given.is_dir() else [("", given)]
        if not files:
            raise EarmarkError(f"{given} holds no {kind}.")
        for name, path in files:
            full = Path(os.path.abspath(path)).as_posix()  # noqa: PTH100
            found.setdefault(full, path)
            least.setdefault(full, name.count("/") + 1)
    return {name: found[full] for full, name in told_apart(least).items()}


def told_apart(least: Mapping[str, int]) -> dict[str, str]:
    """Name each path by as few of its last parts as tell it apart, but by at `least` so many."""
    kept = dict(least)
    while True:
        names = {path: "/".join(path.split("/")[-count:]) for path, count in kept.items()}
        uses = Counter(names.values())
        clashes = [path for path, name in names.items() if uses[name] > 1]
        if not clashes:
            return names
        kept |= {path: kept[path] + 1 for path in clashes}


def without_audio_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and dot + suffix.lower() in AUDIO_SUFFIXES else name


def has_audio_suffix(name: str) -> bool:
    return without_audio_suffix(name) != name


def output_stems(names: Iterable[str]) -> dict[str, str]:
    """Give each recording a relative path for its output files, without an extension.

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


def file_name(text: str) -> str:
    """Turn any text into a name that every file system takes."""
    end = re.sub(r"[^\w.-]+", "_", text)[-60:].encode()[-180:].decode(errors="ignore")
    name = end.strip(".-") or "_"
    return f"_{name}" if ntpath.isreserved(name) else name


def file_names(labels: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """Give each label a file's name. No two are alike, even on a disk that ignores letter case."""
    names, taken = {}, Counter(reserved)
    for label in sorted(set(labels)):
        name = file_name(label)
        taken[key := unicodedata.normalize("NFKC", name).casefold()] += 1
        names[label] = name if taken[key] == 1 else f"{name}~{taken[key]}"
    return names


def folded(text: str) -> str:
    """The same for spellings that differ in case, width, outer spaces or a closing full stop."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    return text.removesuffix(".") or text


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]


# Pairing the names that two sides give a recording.


def match_recordings(
    ours: Iterable[str], theirs: Iterable[str], *, given_together: bool = False
) -> dict[str, str]:
    """Pair the names that two sides give the same recordings, where that is unambiguous.

    Exact names pair first, and then those that differ in slashes, extension or letter case. Then
    one path may be the end of the other, and at last folders such as `labels` and `audio` are left
    out. So `site1/a` never pairs with `site2/a`.

    A label file without a filename column is named after itself. If the user gave it together with
    the other side, and each has only one recording, the two pair whatever their names.
    """
    ours, theirs = list(ours), list(theirs)
    # Each step is the form in which names are compared, and whether one may be the other's ending.
    steps: list[tuple[Callable[[str], str], bool]] = [
        (str, False),
        (_with_slashes, False),
        (lambda name: without_audio_suffix(_with_slashes(name)), False),
        (_normalised, False),
        (_normalised, True),
        (_without_role_folders, False),
        (_without_role_folders, True),
    ]
    pairs: dict[str, str] = {}
    for form, by_ending in steps:
        if len(pairs) == min(len(ours), len(theirs)):
            break
        taken = set(pairs.values())
        free = [name for name in theirs if name not in taken]
        # A bare `a` could mean any folder's `a`, even one that has its labels already.
        candidates = theirs if by_ending else free
        links = _links([name for name in ours if name not in pairs], candidates, form, by_ending)
        uses = Counter(other for others in links.values() for other in others)
        for name, (other, *rivals) in links.items():
            if not rivals and uses[other] == 1 and other not in taken:
                pairs[name] = other
    is_lone = given_together and len(ours) == len(theirs) == 1
    if is_lone and not (has_audio_suffix(ours[0]) and has_audio_suffix(theirs[0])):
        return {ours[0]: theirs[0]}
    return pairs


def _with_slashes(name: str) -> str:
    return "/".join(_parts(name))


def _normalised(name: str) -> str:
    """Drop the extension and the letter case, and spell a YouTube clip as AudioSet does."""
    name = without_audio_suffix(_with_slashes(name))
    if clip := _YOUTUBE_CLIP.search(name):
        start = clip["ms"] or round(1000 * float(clip["seconds"]))
        name = f"{name[: clip.start()]}{clip['video']}_{start}"
    return folded(name)


def _without_role_folders(name: str) -> str:
    *folders, file = _normalised(name).split("/")
    kept = []
    for folder in folders:
        words = re.split(r"[\W_]+", folder)
        telling = [word for word in words if not _ROLE.fullmatch(word)]
        if telling != words:
            telling = [word for word in telling if word not in _LABEL_KINDS]
        if telling:
            kept.append("_".join(telling))
    return "/".join([*kept, file])


def _links(
    left: list[str], right: list[str], form: Callable[[str], str], by_ending: bool
) -> dict[str, set[str]]:
    """Find a few candidates for each name that has any. Two already show that it is ambiguous."""
    whole, within = defaultdict(list), defaultdict(list)
    for other in right:
        key = form(other)
        whole[key].append(other)
        if by_ending:
            for ending in _endings(key):
                within[ending].append(other)
    links = {}
    for name in left:
        key = form(name)
        found = set(whole[key][:2])
        if by_ending:
            found.update(within[key][:2], *(whole[ending][:2] for ending in _endings(key)))
        if found:
            links[name] = found
    return links


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(1, len(parts))]


# Pairing and picking labels.


def match_labels(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """Pair labels that differ at most in letter case and outer spaces.

    A side that has two such spellings is ambiguous, unless the other side has both as well.
    """
    if set(ours) == set(theirs):
        return {label: label for label in ours}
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
                f"One file uses both spellings {some(mine if len(mine) > 1 else other)}. "
                "Spell them alike if they are one class, or name them apart in both files."
            )
    return pairs


def twin_spellings(labels: Iterable[str]) -> list[str]:
    """List the labels that differ from another only in letter case or outer spaces."""
    distinct = dict.fromkeys(labels)
    counts = Counter(map(folded, distinct))
    return [label for label in distinct if counts[folded(label)] > 1]


def refuse_twins(labels: Iterable[str], where: object) -> None:
    if twins := twin_spellings(labels):
        raise EarmarkError(
            f"{where} uses the spellings {some(twins)}. Spell them alike if they are one class, "
            "or name them further apart."
        )


def pick_labels(
    wanted: str | Sequence[str],
    known: Sequence[str],
    advice: Callable[[str, Sequence[str]], str] | None = None,
) -> tuple[str, ...]:
    """Return the `known` labels that a user asked for, in any letter case, with spaces or `_`.

    One string is a list with commas between, in which a label may hold commas of its own.
    `advice` gets a label that is unknown and the known ones, and gives the error's last sentence.
    """
    spelt = {folded(label).replace("_", " "): label for label in known}

    def find(text: str) -> str | None:
        return text if text in known else spelt.get(folded(text).replace("_", " "))

    parts = wanted.split(",") if isinstance(wanted, str) else list(wanted)
    picked = []
    while parts:
        # The longest run of parts that spells a label is taken.
        for count in range(len(parts) if isinstance(wanted, str) else 1, 0, -1):
            if label := find(",".join(parts[:count])):
                picked.append(label)
                break
        else:
            if text := parts[0].strip():
                message = _unknown_label(text, spelt, known)
                raise EarmarkError(f"{message} {advice(text, known)}" if advice else message)
        parts = parts[count:]
    if not picked:
        raise EarmarkError("The list of labels is empty. Name at least one.")
    return tuple(dict.fromkeys(picked))


def _unknown_label(text: str, spelt: Mapping[str, str], known: Sequence[str]) -> str:
    close = difflib.get_close_matches(folded(text), spelt, 3)
    close += [key for key in spelt if folded(text) in key and key not in close]
    hint = f"The labels are {some(known, 60)}."
    if close:
        hint = f"Did you mean {some(spelt[key] for key in close)}?"
    return f"There is no label {text!r}. {hint}"
