"""What each way of learning gains, on sources that were not trained on.

    ESC50=path/to/ESC-50 python benchmarks/learning.py test FOLDER [PART ...]
    python benchmarks/learning.py development FOLDER [PART ...]

The parts are finch, scenes, perceptron, rare, masking, unlabelled, annotators and whisper. Data and
models stay in FOLDER, so a call that is repeated goes on where it stopped. Each figure is the mean
of three seeds, with a paired 95% bootstrap interval over the test recordings.
"""

import logging
import sys
from pathlib import Path

import numpy as np
from learning_data import AUDIO, annotated, as_tags, cut, make_banks, scenes

import earmark
from earmark import Decoder, Events, Rule
from earmark.detection.model import MANIFEST

SEEDS = 3
mode, home = sys.argv[1], Path(sys.argv[2]).absolute()
logging.getLogger("earmark").addHandler(logging.NullHandler())


def trained(name, data, seeds=SEEDS, **options):
    folders = [home / "models" / name / str(seed) for seed in range(seeds)]
    for seed, folder in enumerate(folders):
        if not (folder / MANIFEST).exists():
            earmark.train(data, folder, seed=seed, **options)
    return [earmark.load_model(folder) for folder in folders]


def scored(models, audio):
    return [{path.name: model.score(path) for path in audio.iterdir()} for model in models]


def show(title, reference, systems, **options):
    """Print each system's figures, and their differences from the first's."""
    found = earmark.compare(reference, systems, **options)
    differences = {f"{name}, less the first": own for name, own in found.differences.items()}
    for name, result in (found.systems | differences).items():
        cells = [f"{k} {v.value:.3f} ({v.low:.3f} to {v.high:.3f})" for k, v in result.items()]
        print(title, name, *cells, sep=" | ", flush=True)


# Tags alone, and Whisper: `earmark train` with its defaults.


def labelled_clips(name, audio, events, seconds):
    """Two folders of the same clips, one with times and one with tags."""
    for kind in ("times", "tags"):
        if not (table := home / f"{name}-{kind}/labels.tsv").exists():
            clipped = cut(audio, events, seconds, table.parent)
            (clipped if kind == "times" else as_tags(clipped)).write(table)


def tags_or_times(name, test_audio, reference):
    systems = {
        kind: [
            m.detect(test_audio)
            for m in trained(f"{name}-{kind}", home / f"{name}-{kind}", steps=250)
        ]
        for kind in ("times", "tags")
    }
    show(name, reference, systems, metrics="iou_f1")


def finch_test():
    """For development, it is scored on the recordings that it learnt the times in."""
    part = AUDIO / "finch" / ("test" if mode == "test" else "train")
    return part / "audio", earmark.read_events(part / "events.tsv")


def finch():
    train = AUDIO / "finch/train"
    labelled_clips("finch", train / "audio", earmark.read_events(train / "events.tsv"), 2)
    tags_or_times("finch", *finch_test())


HOUSEHOLD = (
    "cat door_knock glass_breaking laughing rooster siren toilet_flush vacuum_cleaner".split()
)


def household(side, count):
    """The labels are renamed, or `builtin` would bring its own head for them."""
    events = scenes(
        home, f"household-{side}", side, HOUSEHOLD, count, settings={"scenes.events": [1, 3]}
    )
    names = {label: f"sound {index}" for index, label in enumerate(HOUSEHOLD)}
    return home / f"household-{side}/audio", events.renamed({}, names)


def household_scenes():
    labelled_clips("scenes", *household("train", 300), 10)
    tags_or_times("scenes", *household("test", 200))


def whisper():
    """One seed, after the parts finch and scenes. A frozen Whisper's steps are quick."""
    tests = {"finch": finch_test(), "scenes": household("test", 200)}
    for name, data in {"finch": AUDIO / "finch/train", "scenes": home / "scenes-times"}.items():
        options = {"start_from": "hf:openai/whisper-tiny", "steps": 1500, "device": "cpu"}
        models = {
            "builtin": trained(f"{name}-times", home / f"{name}-times", 1, steps=250),
            "whisper-tiny": trained(f"{name}-whisper", data, 1, **options),
        }
        audio, reference = tests[name]
        show(
            name,
            reference,
            {k: own[0].detect(audio) for k, own in models.items()},
            metrics="iou_f1",
        )


# The mixtures of DCASE 2017 task 2. A mixture is searched only for its own class.

RARE = ["crying_baby", "fireworks", "glass_breaking"]
JOINED = Decoder(default=Rule(method="median", length=0.54, max_gap=1, min_length=0.3))


def mixtures(side, count):
    options = {"recipe": "dcase2017-task2", "settings": {"sample_rate": 16000}}
    return scenes(home, f"rare/{side}", side, RARE, count, beds="town", **options)


def own_class(events):
    return events.select(np.array([e.label in e.recording for e in events], bool), events.durations)


def perceptrons():
    """The published network and decoder, at the clips' 16 kHz and for a fixed number of steps."""
    mixtures("train", 150)
    settings = {
        "network.sample_rate": 16000,
        "network.front_end": {"window": 640, "hop": 320, "fft": 1024, "high_hz": 8000},
        "experiment.parts": [],
        "test": None,
        "sources.train.select": None,
        "data.held_out_share": 0,
    }
    by_class = []
    for label in RARE:
        own = {"labels": [label], "sources.train.only": f"_{label}_"}
        options = {"recipe": "dcase2017-task2", "variants": ["synth"], "settings": settings | own}
        by_class.append(trained(f"perceptron-{label}", home / "rare", steps=6000, **options))
    return list(zip(*by_class, strict=True))


def perceptron():
    reference, systems = mixtures("test", 100), {"published decoder": [], "pauses closed": []}
    for models in perceptrons():
        files = [sorted(home.glob(f"rare/test/audio/*_{model.labels[0]}_*")) for model in models]
        scores = [{p.name: m.score(p) for p in own} for m, own in zip(models, files, strict=True)]
        for runs, decoder in zip(systems.values(), (models[0].decoder, JOINED), strict=True):
            runs.append(Events.concatenate([decoder.decode(own) for own in scores]))
    show("perceptron", reference, systems, protocol="dcase2017-task2", interval="bootstrap")


def rare():
    reference, audio = mixtures("test", 100), home / "rare/test/audio"
    mixtures("train", 150)
    systems = {
        "builtin as it is": own_class(earmark.detect(audio, labels=RARE)),
        "default training": [
            own_class(model.detect(audio))
            for model in trained("rare", home / "rare/train", steps=700)
        ],
    }
    show("rare", reference, systems, protocol="dcase2017-task2", interval="bootstrap")


# The trainer's other methods, on a small network from random weights.

LABELS = ["crying_baby", "dog", "glass_breaking", "rooster", "siren"]
SMALL = {
    "network.front_end": {"bands": 32, "window": 320, "hop": 320},
    "network.architecture": {
        "layers": [[16, 2, 2], [24, 1, 2], [32, 1, 2]],
        "width": 48,
        "dilations": [1, 2],
        "contexts": [],
    },
    "crop": 5,
    "loop": {"steps": 900, "batch": 8, "learning_rate": 0.01, "gain_db": 8, "tone_db": 4},
    "data.held_out_share": 0,
}


def short_scenes(name):
    side, count, seed = {
        "few": ("train", 100, 1),
        "many": ("train", 600, 2),
        "test": ("test", 400, 3),
    }[name]
    settings = {"scenes.seconds": 5, "scenes.events": [1, 2], "scenes.event_db": [6, 20]}
    return scenes(home, name, side, LABELS, count, seed, settings=settings)


def source(folder, events, name, **settings):
    events.write(home / f"{name}.tsv", overwrite=True)
    return {"audio": f"{folder}/audio", "labels": f"{name}.tsv", "noise_share": 0.25, **settings}


def small(name, sources, **settings):
    short_scenes("test")
    models = trained(name, home, settings=SMALL | {"sources": sources} | settings)
    return scored(models, home / "test/audio")


def compare_small(title, systems, **options):
    """Segments last 0.2 s here."""
    metrics = "mpauc,segment_f1_macro"
    show(title, short_scenes("test"), systems, metrics=metrics, segment=0.2, **options)


def masking():
    """Dogs are labelled in 100 scenes. In 600 more they bark, but nobody marked them."""
    few, many = source("few", short_scenes("few"), "few"), short_scenes("many")
    no_dogs = many.select(many.label != "dog", many.durations)
    systems = {
        name: small(name, {"a": few, "b": source("many", no_dogs, "no-dogs", annotates=known)})
        for name, known in (("absent", LABELS), ("masked", None))
    }
    compare_small("dogs", systems, labels="dog")


def unlabelled():
    """100 labelled scenes and 600 without labels. Each batch has eight labelled ones."""
    short_scenes("many")
    few = {"a": source("few", short_scenes("few"), "few", share=2)}
    both = few | {"b": {"audio": "many/audio", "noise_share": 0.25}}
    systems = {"labelled only": small("alone", few)}
    systems["mean teacher"] = small("mean-teacher", both, **{"loop.batch": 12})
    teachers = [str(home / "models/mean-teacher" / str(seed)) for seed in range(SEEDS)]
    systems["distilled"] = small("distilled", both, teachers=teachers, **{"loop.batch": 24})
    compare_small("unlabelled", systems)
    del systems["labelled only"]
    compare_small("distillation", systems)


def annotators():
    opinions = annotated(short_scenes("few"), LABELS, 5)
    systems = {
        way: small(way, {"a": source("few", opinions, "opinions", combine=way)})
        for way in ("uniform-soft", "weighted-soft")
    }
    compare_small("annotators", systems)


PARTS = {
    "finch": finch,
    "scenes": household_scenes,
    "perceptron": perceptron,
    "rare": rare,
    "masking": masking,
    "unlabelled": unlabelled,
    "annotators": annotators,
    "whisper": whisper,
}
if not home.exists():
    make_banks(home, mode)
for part in sys.argv[3:] or PARTS:
    PARTS[part]()
