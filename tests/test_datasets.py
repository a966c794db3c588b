import io
import json
import os
import tarfile
from dataclasses import replace
from pathlib import Path

import miniatures
import pytest
from helpers import write
from miniatures import zipped

from earmark.errors import EarmarkError
from earmark.recipes import datasets, experiments
from earmark.training.discover import existing, find_sources, read_data_set
from earmark.training.recipe import Recipe

FILLER = os.urandom(5000)


@pytest.fixture
def maestro(zenodo):
    zenodo.records[7244360] = {
        "development_audio.zip": zipped({"cafe/a.wav": FILLER}, "development_audio/"),
        "development_annotation.zip": zipped(
            {f"soft_labels_cafe/{n}.txt": "0\t1\tcar\t0.5\n" for n in "ab"},
            "development_annotation/",
        ),
        "other.zip": b"not asked for",
    }
    return zenodo


def test_it_unpacks_shows_the_licence_and_lists_what_is_missing(cli, maestro):
    status, out, err = cli("data", "MAESTRO", "d")
    assert (status, out) == (0, "soft_labels_cafe/b\n")
    assert "cc-by-4.0" in err and "1 of 2 recordings are here" in err
    assert Path("d/maestro/development_audio/cafe/a.wav").read_bytes() == FILLER
    maestro.records.clear()
    assert cli("data", "maestro", "d").out == cli("data", "maestro", "d", "--check").out == out
    assert len(maestro.asked) == 2
    assert "Leave out --check" in cli("data", "maestro", "elsewhere", "--check").err


def test_a_busy_server_that_drops_connections_is_tried_until_the_file_is_whole(cli, maestro):
    maestro.refusals, maestro.cut_after = [429, 503, 502], 500
    assert cli("data", "maestro", "d").status == 0
    assert maestro.asked[:11] == list(range(0, 5001, 500))
    assert Path("d/maestro/development_audio/cafe/a.wav").read_bytes() == FILLER


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_that_gains_nothing_stops_and_can_go_on_later(cli, maestro, takes_ranges):
    maestro.cut_after, maestro.takes_ranges = 1000, False
    status, _, err = cli("data", "maestro", "d")
    assert status == 2 and "Run the command again" in err
    assert not Path("d/maestro").exists()
    maestro.cut_after, maestro.takes_ranges, maestro.asked = None, takes_ranges, []
    assert cli("data", "maestro", "d").status == 0
    assert maestro.asked[0] == 1000 * takes_ranges
    assert Path("d/maestro/development_audio/cafe/a.wav").read_bytes() == FILLER


@pytest.mark.parametrize(("status", "tries"), [(503, 4), (429, 4), (404, 1)])
def test_only_a_busy_server_is_asked_again_after_each_pause(maestro, tmp_path, status, tries):
    remote = datasets.zenodo_record(7244360)[0][0]
    maestro.refusals = [status] * 10
    with pytest.raises(EarmarkError, match=f"{status}.*Run the command again"):
        datasets.download(remote, tmp_path / "part")
    assert len(maestro.refusals) == 10 - tries


def test_a_wrong_checksum_is_never_used(cli, maestro):
    maestro.corrupts = True
    assert "checksum" in cli("data", "maestro", "d").err
    assert not Path("d/maestro").exists() and len(maestro.asked) == 1


def test_a_users_own_file_stays(cli, maestro):
    file = write("d/maestro/development_annotation/soft_labels_cafe/a.txt", "corrected")
    status, _, err = cli("data", "maestro", "d")
    assert status == 2 and "a.txt" in err
    assert [path.name for path in file.parent.iterdir()] == ["a.txt"]
    assert file.read_text() == "corrected"


def test_an_archive_that_was_downloaded_by_hand_is_used(cli, maestro):
    Path("d").mkdir()
    Path("d/development_audio.zip").write_bytes(maestro.records[7244360]["development_audio.zip"])
    assert cli("data", "maestro", "d").status == 0
    assert len(maestro.asked) == 1 and Path("d/development_audio.zip").exists()


@pytest.mark.parametrize("name", ["../../../out.txt", "/out.txt", "..\\out.txt", "C:/out.txt"])
def test_an_archive_cannot_write_outside(cli, maestro, name):
    maestro.records[7244360]["development_audio.zip"] = zipped({"fine.wav": "", name: "x"})
    assert "outside" in cli("data", "maestro", "d").err
    assert not [path for path in Path().rglob("*") if path.suffix in (".txt", ".wav")]


def test_links_in_an_archive_are_left_out(cli, zenodo):
    with tarfile.open(None, "w:gz", buffer := io.BytesIO()) as archive:
        link = tarfile.TarInfo("metadata")
        link.type, link.linkname = tarfile.SYMTYPE, ".."
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("metadata/a.tsv"))
    zenodo.records[4639776] = {"audioset_metadata.tar.gz": buffer.getvalue()}
    assert "6444477 cannot be listed" in cli("data", "desed", "d").err
    assert Path("d/metadata/a.tsv").exists() and not Path("d/metadata").is_symlink()


def test_a_finished_download_of_a_former_part_is_recognised_without_zenodo(cli, zenodo):
    miniatures.dcase2024(zenodo)
    former = datasets.Record(7244360, "development_a*.zip", "maestro/{stem}")
    datasets.get(replace(datasets.DATASETS["maestro"], parts=(former,)), Path("d"))
    assert Path("d/.earmark-data/7d27006944a03d62ef1b807a").exists()
    zenodo.records.clear()
    assert cli("data", "maestro", "d")[:2] == (0, "")
    source = Recipe.parse(recipe_keys("dcase2024")[0], "").sources["maestro"]
    assert len(read_data_set("maestro", source, Path("d"))[0]) == 11


# In the whole of a release, the recipes' patterns must find their recordings and no others.


def recipe_keys(name, *variants, part=""):
    """The settings for training, and those of the test."""
    text = json.dumps(experiments.load_recipe(name, variants))
    keys = json.loads(text.replace("{part}", part))
    keys.pop("experiment", None)
    return keys, keys.pop("test")


def resolved(name, *variants, part=""):
    """The stems of the recordings in each source and test set, and the labels in them all."""
    keys, test_keys = recipe_keys(name, *variants, part=part)
    sets = {s.name: (s.files, s.events) for s in find_sources(Recipe.parse(keys, name), Path("d"))}
    test = experiments.TestSettings.parse(test_keys, name)
    for key, own in {"test": test, "long": test.maestro, "tune_on": test.tune_on}.items():
        if own:
            sets[key] = read_data_set(key, own, Path("d"))
    labels = {label for _, events in sets.values() if events for label in events.label}
    return {key: sorted(p.stem for p in files.values()) for key, (files, _) in sets.items()}, labels


def get(cli, *names, own=None):
    for name, content in (own or {}).items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_bytes(content)
    assert [cli("data", name, "d").status for name in names] == [0] * len(names)


def stems(files, folder):
    return sorted(Path(name).stem for name in files if name.startswith(f"audio/{folder}/"))


def test_task2_finds_the_mixtures_and_gets_no_source_data(cli, zenodo):
    miniatures.task2(zenodo)
    get(cli, "dcase2017-task2")
    assert not list(Path("d").rglob("source_data")) and Path("d/LICENSE.txt").exists()
    for label in miniatures.RARE:
        train, test, final = (
            [f"mixture_{subset}_{label}_{i:03d}_ab" for i in range(1, 10)]
            for subset in ("devtrain", "devtest", "evaltest")
        )
        assert resolved("dcase2017-task2", part=label) == ({"train": train, "test": test}, {label})
        found, _ = resolved("dcase2017-task2", "evaluation", part=label)
        assert found == {"train": test + train, "test": final}


def test_task3_finds_the_verified_folds(cli, zenodo):
    miniatures.task3(zenodo)
    get(cli, "dcase2017-task3")
    names = [f"a{i:03d}" for i in range(12)]
    for fold in range(4):
        test = names[fold::4]
        found, _ = resolved("dcase2017-task3", part=f"fold{fold + 1}")
        assert found == {"train": sorted({*names} - {*test}), "test": test}
    found, _ = resolved("dcase2017-task3", "evaluation")
    assert found == {"train": names, "test": [f"b{i:03d}" for i in range(4)]}
    keys, _ = recipe_keys("dcase2017-task3", "evaluation")
    (source,) = find_sources(Recipe.parse(keys, ""), Path("d"))
    assert sorted(source.events.label) == ["car"] * 12 + ["children"] * 12


def test_task4_finds_the_clips_that_its_lists_name(cli, zenodo, monkeypatch):
    get(cli, "dcase2017-task4", own=(own := miniatures.task4(zenodo, monkeypatch)))
    listed = b"".join(zenodo.files.values()).decode()
    train, test, final = (
        [stem for stem in stems(own, subset) if stem[1:] in listed]
        for subset in ("training", "testing", "evaluation")
    )
    assert resolved("dcase2017-task4")[0] == {"train": train, "test": test}
    assert resolved("dcase2017-task4", "evaluation")[0] == {"train": test + train, "test": final}


def test_dcase2024_finds_each_source(cli, zenodo):
    get(cli, "desed", "maestro", "dcase2024-evaluation", own=(own := miniatures.dcase2024(zenodo)))
    found, _ = resolved("dcase2024")
    tested = [f"cafe_restaurant_{i:02d}" for i in (4, 10)]
    tested += [f"city_center_{i:02d}" for i in (5, 9, 10)]
    long = [f"{s}_{i:02d}" for s in ("cafe_restaurant", "city_center") for i in range(3, 11)]
    tables = "".join(
        path.read_text()
        for path in Path("d").glob("**/metadata/**/*.tsv")
        if path.stem != "durations"
    )

    def listed(names):
        return sorted(name for name in names if f"{name}.wav" in tables)

    synthetic = listed(f"train{i}" for i in range(24))
    assert found == {
        "maestro": [name for name in long if name not in tested],
        "synthetic": synthetic,
        "strong": listed(stems(own, "train/strong_label_real")) + synthetic,
        "weak": stems(own, "train/weak"),
        "unlabelled": stems(own, "train/unlabel_in_domain"),
        "validation": listed(f"validation{i}" for i in range(6)),
        "test": listed(stems(own, "validation/validation")),
        "long": tested,
    }


def test_realdesed_finds_each_split(cli, zenodo):
    miniatures.realdesed(zenodo)
    get(cli, "realdesed")
    splits = {split: [f"{split}{i}" for i in range(8)] for split in ("train", "validation", "test")}
    assert resolved("realdesed")[0] == splits | {"tune_on": splits["validation"]}
    metadata = recipe_keys("realdesed", "figure")[1]["metadata"]
    assert existing(Path("d"), [metadata]) == [Path("d/test/metadata.csv")]
