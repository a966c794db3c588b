"""The manual's commands, run in order in one folder. The recipes' pages have their own tests."""

import io
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import uvicorn
from distributed import LocalCluster
from helpers import RATE, commands_in, lines, write, write_audio

import earmark
from earmark.audio import read_audio
from earmark.files import Journal

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
MARKS = [(0.5, 3.2, "speech"), (4.2, 5.2, "dog")]
HEADER = ("filename", "onset", "offset", "event_label")
# Installing is CI's job. The checkpoints are the importing tests', and the microphone is listen's.
ELSEWHERE = re.compile(r"pip install|uv |earmark models import|earmark listen (--labels|rtsp:)")
SHORTER = {
    "train": ["--steps", "2", "--set", "crop=2", "--set", "validation.count=3"],
    "synth": ["--count", "8"],
    "review": ["--no-browser"],
}


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[1]


@pytest.fixture
def folder(cli, example):
    """The files that the manual speaks of."""
    sound = read_audio(example, RATE)[: 6 * RATE]
    shutil.copytree(example.parent, "examples")
    write_audio("kitchen.m4a", sound)
    names = [f"{index}.wav" for index in range(4)]
    for index, name in enumerate(names):
        for place in (
            "audio",
            "recordings",
            "my-recordings",
            "backgrounds",
            "bank/dog",
            "bank/speech",
        ):
            write_audio(f"{place}/{name}", sound / (index + 1))
        for place in ("labels", "my-recordings", "alice", "bob"):
            write(f"{place}/{index}.txt", lines(MARKS))
    table = [(name, *mark) for name in names for mark in MARKS]
    write("validation.tsv", lines([HEADER, *table]))
    write("garden.tsv", lines([HEADER, ("20260314_021000.WAV", 0, 1, "dog")]))
    write_audio("nights/20260314_021000.wav", sound)
    write("durations.tsv", lines([("filename", "duration"), *((name, 6) for name in names)]))
    write("tags.tsv", lines([("filename", "event_labels"), *((name, "bark") for name in names)]))
    raw = [(*row, who) for row in table for who in "ab"]
    write("annotations_raw.csv", lines([(*HEADER, "annotator_id"), *raw], ","))
    write("metadata.csv", "filename,target_classes\n0.wav,dog\n")
    raven = ("Selection", "View", "Begin Time (s)", "End Time (s)", "Species")
    write("raven-tables/0.Table.1.selections.txt", lines([raven, (1, "Spectrogram 1", *MARKS[0])]))
    write("maestro/a.txt", "0\t1\tcar\t0.8\n")
    write("sources.toml", block("docs/settings.md", "toml"))
    assert cli("detect", "audio", "-o", "events.tsv", "--scores", "scores").status == 0
    with Journal(Path(), "other").writing(Path("decoder.json")) as file:  # As `tune` would.
        file.write(block("docs/decoding.md", "json"))
    shutil.copytree(Path(earmark.__file__).parent / "builtin", "my-model")


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)])
def test_a_pages_commands(cli, folder, monkeypatch, page):
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)  # It would wait for Ctrl-C.
    if page == "README.md":
        shutil.rmtree("my-model")
    for command in (part for line in commands_in(page) for part in line.split(" && ")):
        if ELSEWHERE.match(command):
            continue
        feeder, _, command = command.rpartition(" | ")
        words = shlex.split(command, comments=True)
        assert words[0] == "earmark"
        if feeder:  # What ffmpeg would send.
            wav = write_audio("piped.wav", read_audio(Path("kitchen.m4a"), RATE)).read_bytes()
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(wav)))
        if "--cluster" in words:
            with LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
                outcome = cli(*words[1:-1], cluster.scheduler_address)
        else:
            outcome = cli(*words[1:], *SHORTER.get(words[1], ()))
        assert outcome.status == 0, (command, outcome.err)
        assert "-o" not in words or Path(words[words.index("-o") + 1]).exists()


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("detecting", "evaluating", "finding"))]
)
def test_a_pages_python(folder, page):
    names = {
        "samples": np.zeros(44100),
        "scores": earmark.read_scores("scores"),
        "earmark": earmark,
    }
    exec(block(page, "python"), names)
    assert {"event", "events", "result"} & set(names)


def test_the_module_in_the_manual_is_trained(folder):
    names = {}
    exec(block("docs/own-networks.md", "python").replace("minutes=5", "steps=2"), names)
    assert names["model"].labels == ("dog", "speech")
    assert names["model"].manifest.frame_samples == 640


def test_the_readme_shows_what_the_example_gives(builtin, example):
    shown = [line.split() for line in block("README.md", "text").splitlines()[2:]]
    found = [
        [e.label, f"{e.onset:.3f}", f"{e.offset:.3f}", f"{e.confidence:.2f}"]
        for e in builtin.detect(example)
    ]
    assert shown == found


def test_the_scene_settings_in_the_manual(cli, folder):
    recipe = write("scenes.toml", block("docs/synthesis.md", "toml"))
    events = earmark.synthesise("bank", "made", recipe=recipe, count=3)
    assert set(events.durations.values()) == {20}


@pytest.mark.parametrize(
    "page", [*PAGES, *(f"docs/recipes/{p.name}" for p in sorted((ROOT / "docs/recipes").iterdir()))]
)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", (ROOT / page).read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles], (
                link
            )


def test_the_reference_is_that_of_the_source():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert made["PAGE"].read_text("utf-8") == made["page"]()


LAYERS = (
    "errors jobs names files settings events scores audio formats annotators metrics decoding "
    "detection synthesis networks training recipes report cli"
).split()


def test_a_layer_imports_only_those_above_it():
    source, upward = ROOT / "src/earmark", set()
    for path in source.rglob("*.py"):
        layer = path.relative_to(source).parts[0].removesuffix(".py")
        # What is imported only for annotations is not imported when the code runs.
        code = re.sub(r"if TYPE_CHECKING:\n(    .*\n|\n)+", "", path.read_text("utf-8"))
        for imported in re.findall(r"from earmark(?:\.| import )(\w+)", code):
            if {layer, imported} <= set(LAYERS) and LAYERS.index(imported) > LAYERS.index(layer):
                upward.add((layer, imported))
    assert upward == {
        ("events", "formats"),
        ("scores", "formats"),
        ("metrics", "decoding"),
        ("detection", "networks"),
    }
