"""Whether each kind of label teaches: small experiments on scenes from the bank.

The test scenes share no source with the training scenes. Annotators are simulated by a rule.

python benchmarks/learning.py
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
from common import DATA

import earmark
from earmark import Events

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
    "loop": {"steps": 400, "batch": 8, "learning_rate": 0.01, "gain_db": 8, "tone_db": 4},
    "data.held_out_share": 0,
}
logging.getLogger("earmark").addHandler(logging.NullHandler())


def scenes(name, split, count, seed):
    settings = {"scenes.seconds": 5, "scenes.events": [1, 2], "scenes.event_db": [6, 20]}
    options = {"labels": LABELS, "split": split, "count": count, "seed": seed, "settings": settings}
    beds = DATA / "audio/backgrounds"
    return earmark.synthesise(DATA / "audio/bank", home / name, backgrounds=beds, **options)


def source(folder, events, name, **settings):
    events.write(home / f"{name}.tsv")
    return {"audio": f"{folder}/audio", "labels": f"{name}.tsv", **settings}


def scores(name, sources, **settings):
    model = earmark.train(home, home / name, settings=SMALL | {"sources": sources} | settings)
    return {path.name: model.score(path) for path in (home / "test/audio").iterdir()}


def compare(title, systems, **options):
    """`mpauc` is on segments of 0.2 s here."""
    found = earmark.compare(test, systems, metrics="mpauc,psds1_macro", segment=0.2, **options)
    for name, result in {
        **found.systems,
        "difference": next(iter(found.differences.values())),
    }.items():
        cells = [
            f"{k} {own.value:.3f} ({own.low:.3f} to {own.high:.3f})" for k, own in result.items()
        ]
        print(title, name, *cells, sep=" | ", flush=True)


def annotated(events):
    """Three of nine annotators a scene. Three are careful, and six miss, shift and mistake."""
    rng, rows, who = np.random.default_rng(0), [], []
    for _, own in events.by_recording():
        for person in rng.choice(9, 3, replace=False):
            slip, shift = (0.02, 0.03) if person < 3 else (0.25, 0.3)
            for name, *times, label, _ in own:
                if rng.random() > slip:
                    times = np.sort(np.clip(rng.normal(times, shift), 0, 5))
                    rows.append(
                        (name, *times, rng.choice(LABELS) if rng.random() < slip else label)
                    )
                    who.append(f"simulated {person}")
    return Events(*zip(*rows, strict=True), {"annotator": np.array(who, object)})


with tempfile.TemporaryDirectory() as temporary:
    home = Path(temporary)
    few, many = scenes("few", "train", 40, 1), scenes("many", "train", 400, 2)
    test = scenes("test", "validation", 400, 3)

    none = np.full(len(many), np.nan)
    tags = source("many", Events(many.recording, none, none, many.label), "tags")
    weak = scores("weak", {"a": tags}, **{"loop.pooling": "power"})
    whole = {n: earmark.Scores(s.values.max(0)[None], s.labels, hop=5) for n, s in weak.items()}
    compare("Weak labels", {"its clip scores": whole, "its frames": weak})

    strong, no_dogs = source("few", few, "few"), many.select(many.label != "dog")
    masked, unmasked = (
        scores(name, {"a": strong, "b": source("many", no_dogs, name, share=3, annotates=known)})
        for name, known in (("masked", None), ("unmasked", LABELS))
    )
    compare("Dogs", {"unmasked": unmasked, "masked": masked}, labels="dog")
    for name, own in {"unmasked": unmasked, "masked": masked}.items():
        found = earmark.evaluate(test, own, metrics="segment_f1", labels="dog", resamples=1000)
        f1 = found["segment_f1"]
        print(
            f"Dogs | {name} | segment_f1 {f1.value:.3f} ({f1.low:.3f} to {f1.high:.3f})", f1.details
        )

    teacher = {"loop.consistency_weight": 2, "loop.teacher_decay": 0.99, "loop.batch": 16}
    alone = scores("alone", {"a": strong})
    taught = scores("taught", {"a": strong, "b": {"audio": "many/audio"}}, **teacher)
    compare("Unlabelled audio", {"without": alone, "with": taught})

    opinions = annotated(scenes("some", "train", 100, 4))
    combined = {
        strategy: scores(strategy, {"a": source("some", opinions, strategy, combine=strategy)})
        for strategy in ("random-fixed", "weighted-soft")
    }
    compare("Annotators", combined)
