"""The public data sets in their released layouts, with a few synthesised recordings.

The files that no recipe reads are here too, so that a pattern which matches too much shows. The
names are from the data sets' READMEs, dcase_util, soundata, DESED and DESED_task. Those do not say
which of several archives holds which file, or what the 2024 evaluation set's archive is called.
"""

import hashlib
import io
import tarfile
import wave
import zipfile
from dataclasses import replace

import numpy as np
from helpers import RATE, lines, tones

from earmark.recipes.datasets import DATASETS

HASH = "20b255387a2d0cddc0a3dff5014875e7"
EVALUATION_HASH = "bbb81504db15a03680a0044474633b67"
RARE = ("babycry", "glassbreak", "gunshot")
HEADER = ("filename", "onset", "offset", "event_label")


def wav(sound):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def zipped(files, top=""):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(top + name, content)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(None, "w:gz", buffer := io.BytesIO()) as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def clips(names, labels, seconds=4, **options):
    """Audio by name, and rows of name, onset, offset and label. A label's place sets its pitch."""
    pitches = (
        labels if isinstance(labels, dict) else {k: 400 * 2.2**i for i, k in enumerate(labels)}
    )
    audio, rows = {}, []
    for name in names:
        seed = int(hashlib.md5(name.encode()).hexdigest()[:8], 16)
        sound, events = tones(seed, pitches, seconds, **{"length": (1.0, 1.8), **options})
        audio[name] = wav(sound)
        rows += [(name, *event) for event in events]
    return audio, rows


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def blank(*names):
    """Files that need no content: a moment's silence, or nothing."""
    return {name: wav(np.zeros(160)) if name.endswith(".wav") else b"" for name in names}


def tut_record(top, archives, parts):
    """Each kind of archive, in as many numbered `parts` as it has. All have the folder `top`."""
    record = {}
    for kind, files in archives.items():
        count, entries = parts.get(kind, 1), list(files.items())
        for i in range(count):
            name = f"{top}.{kind}.{i + 1}.zip" if count > 1 else f"{top}.{kind}.zip"
            record[name] = zipped(dict(entries[i::count]), f"{top}/")
    return record


def rare_mixtures(*subsets):
    files = blank("EULA.pdf")
    for subset in subsets:
        home = f"{subset}/{HASH if 'dev' in subset else EVALUATION_HASH}"
        for label in RARE:
            names = [f"mixture_{subset}_{label}_{i:03d}_ab.wav" for i in range(10)]
            audio, rows = clips(names, [label], share=0.6)
            rows += [(name,) for name in names if name not in {row[0] for row in rows}]
            audio.pop(names[0])
            files |= under(f"{home}/audio", audio)
            files[f"{home}/meta/event_list_{subset}_{label}.csv"] = lines(rows)
            recipes = "".join(f"- mixture_audio_filename: {name}\n" for name in names)
            files[f"{home}/meta/mixture_recipes_{subset}_{label}.yaml"] = recipes
    return under("data/mixture_data", files)


def task2(server):
    name, subsets = "TUT-rare-sound-events-2017", ("devtrain", "devtest")
    events = blank(*(f"{label}/31527.{kind}" for label in RARE for kind in ("wav", "yaml")))
    shared = {
        "doc": blank("README.md", "README.html"),
        "source_data_events": under("data/source_data/events", events),
    }
    backgrounds = ("README.md", "EULA.pdf", "bg_screening.csv", "error.txt", "audio/a001_0_30.wav")
    setup = (f"cv_setup/{kind}_{subset}.yaml" for kind in ("bgs", "events") for subset in subsets)
    sources = under("bgs", blank(*backgrounds)) | blank(*setup)
    code = blank("EULA.pdf", "core.py", "mixing_params.yaml", "requirements.txt")
    archives = shared | {
        "code": under("TUT_Rare_sound_events_mixture_synthesizer", code),
        "source_data_bgs_and_cvsetup": under("data/source_data", sources),
        "mixture_data": rare_mixtures(*subsets),
    }
    server.records[401395] = tut_record(
        f"{name}-development", archives, {"source_data_bgs_and_cvsetup": 8, "mixture_data": 9}
    )
    server.records[1160455] = blank("LICENSE.txt", "FREESOUNDCREDITS.txt") | tut_record(
        f"{name}-evaluation",
        shared | {"mixture_data": rare_mixtures("evaltest")},
        {"mixture_data": 5},
    )


def task3(server):
    def table(rows, names):
        return lines((name, "street", *rest) for name, *rest in rows if name in names)

    def annotations(rows, names):
        return {
            f"meta/street/{n[-8:-4]}.ann": lines(r[1:] for r in rows if r[0] == n) for n in names
        }

    labels, name = ["car", "children"], "TUT-sound-events-2017"
    audio, rows = clips([f"audio/street/a{i:03d}.wav" for i in range(12)], labels, 6, share=1)
    names, meta = list(audio), annotations(rows, audio)
    for fold in range(4):
        setup, test = f"evaluation_setup/street_fold{fold + 1}", names[fold::4]
        meta[f"{setup}_train.txt"] = table(rows, set(names) - set(test))
        meta[f"{setup}_test.txt"] = lines((own, "street") for own in test)
        meta[f"{setup}_evaluate.txt"] = table(rows, test)
    meta["meta.txt"] = table([(*row, "mixture") for row in rows], names)
    meta |= {f"non_verified/{path}": text.replace("car", "children") for path, text in meta.items()}
    for own in names:  # Only the verified annotations have these seven columns.
        wide = [(*row, "mixture", own[-8:-4]) for row in rows]
        meta[f"meta/street/{own[-8:-4]}.ann"] = table(wide, [own])
    doc = blank("README.md", "README.html", "EULA.pdf")
    server.records[814831] = tut_record(
        f"{name}-development", {"doc": doc, "meta": meta, "audio": audio}, {"audio": 2}
    )
    audio, rows = clips([f"audio/street/b{i:03d}.wav" for i in range(4)], labels, 6, share=1)
    meta = annotations(rows, audio) | {
        "evaluation_setup/street_test.txt": lines((own, "street") for own in audio),
        "evaluation_setup/street_evaluate.txt": table(rows, audio),
    }
    server.records[1040179] = tut_record(
        f"{name}-evaluation", {"doc": doc, "meta": meta, "audio": audio}, {}
    )


def task4(server, monkeypatch):
    """Gives what `earmark data` does not get: the audio, and the repository's other lists."""
    # As in the real set, no label is on most clips. The baseline would give such a one to silence.
    labels = ["Air horn, truck horn", "Bus", "Car", "Train"]
    everything = blank("README.md", "APACHE_LICENSE.txt", "sound_event_list_17_classes.txt")
    for subset, count in (("training", 160), ("testing", 12), ("evaluation", 12)):
        names = [f"{subset[:7]}{i:04d}_30.000_40.000.wav" for i in range(count)]
        audio, rows = clips(names, labels, 3, share=0.3, length=(1.8, 2.6))
        weak = lines((name, "30.000", "40.000", label) for name, *_, label in rows)
        server.files[f"groundtruth_weak_label_{subset}_set.csv"] = weak.encode()
        if subset != "training":
            server.files[f"groundtruth_strong_label_{subset}_set.csv"] = lines(rows).encode()
        if subset == "evaluation":
            everything["groundtruth_weak_label_evaluation_set.csv"] = weak.encode()
        else:
            videos = ((name[:11], "30.000", "40.000", '"Bus"', '"/m/01bjv"') for name in names)
            everything[f"{subset}_set.csv"] = lines(videos, ",").encode()
            everything |= blank(
                f"{subset}_set_num_files_per_class.csv", f"duration_of_files_in_{subset}_set.csv"
            )
        audio.pop(rows[0][0])
        everything |= {f"audio/{subset}/Y{name}": content for name, content in audio.items()}
    real = DATASETS["dcase2017-task4"]
    bodies = [server.files[part.address.rpartition("/")[2]] for part in real.parts]
    parts = [
        replace(p, md5=hashlib.md5(b).hexdigest()) for p, b in zip(real.parts, bodies, strict=True)
    ]
    monkeypatch.setitem(DATASETS, "dcase2017-task4", replace(real, parts=tuple(parts)))
    return everything


def dcase2024(server):
    """Gives the audio that is not on the server."""
    desed, long = {"Dog": 400, "Speech": 900}, {"length": (2, 4)}
    youtube, tables, synthetic = {}, {}, {}
    for folder, table in {
        "train/weak": "train/weak.tsv",
        "train/unlabel_in_domain": "train/unlabel_in_domain.tsv",
        "train/strong_label_real": "train/audioset_strong.tsv",
        "validation/validation": "validation/validation.tsv",
    }.items():
        names = [f"Y{folder[-7:].replace('/', '-')}{i:04d}_0.000_10.000.wav" for i in range(8)]
        audio, rows = clips(names, desed, 10, **long)
        tags = [(n, ",".join(row[3] for row in rows if row[0] == n)) for n in names]
        text = lines([HEADER, *rows])
        text = lines([("filename", "event_labels"), *tags]) if "weak" in table else text
        tables[f"metadata/{table}"] = (
            lines([["filename"], *zip(names)]) if "unlabel" in table else text
        )
        audio.pop(rows[0][0])
        youtube |= under(f"audio/{folder}", audio)
    header, *validation = tables["metadata/validation/validation.tsv"].splitlines(keepends=True)
    for half, name in enumerate(("test_dcase2018", "eval_dcase2018")):
        tables[f"metadata/validation/{name}.tsv"] = "".join([header, *validation[half::2]])
    for split in ("train", "validation"):
        audio, rows = clips(
            [f"{split}{i}.wav" for i in range(24 if split == "train" else 6)], desed, 10, **long
        )
        home, beside = f"{split}/synthetic21_{split}", {}
        for name in audio:
            beside[f"{name[:-4]}.txt"] = lines(row[1:] for row in rows if row[0] == name)
            beside[f"{name[:-4]}.jams"] = '{"file_metadata": {"duration": 10.0}, "annotations": []}'
        synthetic |= under(f"audio/{home}/soundscapes", audio | beside)
        synthetic[f"metadata/{home}/soundscapes.tsv"] = lines([HEADER, *rows])
        if split == "validation":
            durations = [("filename", "duration"), *((name, 10.0) for name in audio)]
            synthetic[f"metadata/{home}/durations.tsv"] = lines(durations)
    server.records[6444477] = {
        "audioset_strong.tsv": tables.pop("metadata/train/audioset_strong.tsv").encode()
    }
    server.records[4639776] = {"audioset_metadata.tar.gz": tarred(tables)}
    server.records[6026841] = {"dcase_synth.zip": zipped(synthetic, "dcase_synth/")}

    maestro = {"car": 1800, "footsteps": 3200, "birds_singing": 5500}
    names = [
        f"{s}/{s}_{i:02d}.wav" for s in ("cafe_restaurant", "city_center") for i in range(3, 11)
    ]
    audio, rows = clips(names, maestro, 23, share=1, length=(5, 9))
    soft = {
        f"soft_labels_{name[:-4]}.txt": lines(
            (second, second + 1, label, 0.9 if onset < second + 0.5 < offset else 0.1)
            for own, onset, offset, label in rows
            for second in range(23)
            if own == name
        )
        for name in names
    }
    server.records[7244360] = {
        "development_audio.zip": zipped(audio, "development_audio/"),
        "development_annotation.zip": zipped(soft, "development_annotation/"),
    }
    server.records[11425124] = {
        "eval24.zip": zipped(clips(["e1.wav", "e2.wav"], desed, 10)[0], "eval24/")
    }
    return youtube


def realdesed(server):
    server.records[20056072], rng = {}, np.random.default_rng(0)
    for split in ("train", "validation", "test"):
        names = [f"{split}{i}.wav" for i in range(8)]
        audio, rows = clips(names, ["footsteps", "microwave"], 12, share=1, length=(2, 4))
        raw = [
            (
                name,
                round(onset + rng.uniform(0, 0.1), 3),
                offset,
                label,
                who * 77,
                who == "1",
                "unreviewed",
                "",
            )
            for name, onset, offset, label in rows
            for who in "12"
        ]
        header = ("filename", "onset", "offset", "class")
        more = ("annotator_id", "annotator_is_creator", "review_status", "reviewer_id")
        devices = ["iPhone 15", "Samsung_Galaxy", "Zoom H1", "iPad"]
        metadata = {
            "filename": names,
            "target_classes": ["footsteps;microwave"] * 8,
            "non_target_classes": [""] * 8,
            "recording_device": devices * 2,
            "device_placement": ["static", "mobile"] * 4,
            "recording_environment": ["kitchen"] * 4 + ["kitchen;hallway"] * 4,
            "scene_description": ["Someone heats a meal."] * 8,
            "license": ["CC0"] * 8,
        }
        files = {
            "annotations.csv": lines([header, *rows], ","),
            "annotations_raw.csv": lines([header + more, *raw], ","),
            "metadata.csv": lines([metadata, *zip(*metadata.values(), strict=True)], ","),
        }
        server.records[20056072][f"{split}.zip"] = zipped(files | under("audio", audio))
