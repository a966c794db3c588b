import io
import os
import tarfile
from pathlib import Path

import pytest
from helpers import write
from miniatures import zipped

from earmark.errors import EarmarkError
from earmark.recipes import datasets

FILLER = os.urandom(5000)


@pytest.fixture
def maestro(zenodo):
    zenodo.records[7244360] = {
        "development_audio.zip": zipped({"cafe/a.wav": FILLER}),
        "development_annotation.zip": zipped(
            {f"soft_labels_cafe/{n}.txt": "0\t1\tcar\t0.5\n" for n in "ab"}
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
def test_only_a_busy_server_is_asked_again_and_only_after_each_pause(maestro, status, tries):
    remote = datasets.zenodo_record(7244360)[0][0]
    maestro.refusals = [status] * 10
    with pytest.raises(EarmarkError, match=f"{status}.*Run the command again"):
        datasets.download(remote, Path("part"))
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
