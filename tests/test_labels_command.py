import csv
from pathlib import Path

import pytest
from helpers import rows, write
from hypothesis import given
from hypothesis import strategies as st

import earmark
from earmark import Events

TEXT = st.text("ab ,;\"'=+-@.1é<|\\#", min_size=1, max_size=6).filter(lambda t: t == t.strip())
EVENT = st.tuples(TEXT, st.integers(0, 10**11), st.integers(0, 10**7), TEXT, st.integers(0, 1000))


@pytest.mark.parametrize("format", ["tsv", "csv", "json", "raven", "label-studio", "audacity"])
@given(drawn=st.lists(EVENT, min_size=1, max_size=5))
def test_what_is_written_reads_back_the_same(tmp_path, format, drawn):
    events = Events.from_rows(
        (
            "e" if format == "audacity" else f"{name}.wav",
            on / 1e6,
            (on + length) / 1e6,
            label,
            c / 1000,
        )
        for name, on, length, label, c in drawn
    )
    events.write(tmp_path / "e.txt", format)
    back = earmark.read_events(tmp_path / "e.txt")
    assert sorted(rows(back)) == sorted(rows(events))
    assert format == "audacity" or sorted(back.confidence) == sorted(events.confidence)


def test_a_spreadsheet_finds_no_formula(tmp_path):
    Events.from_rows([("-a.wav", 0, 1, "=1+1")], {"@b.wav": 1}).write(tmp_path / "e.csv")
    cells = [cell for row in csv.reader((tmp_path / "e.csv").open()) for cell in row]
    assert {"'-a.wav", "'=1+1", "'@b.wav"} <= set(cells)


def test_bands_survive_audacity_and_raven(cli):
    write("a.txt", "1\t2\twren\n\\\t900\t5000\n3\t4\towl\n")
    assert cli("labels", "convert", "a.txt", "-o", "b.selections.txt").status == 0
    assert (
        cli("labels", "convert", "b.selections.txt", "-o", "out/", "--format", "audacity").status
        == 0
    )
    assert Path("out/a.txt").read_text().splitlines()[:3] == [
        "1.000000\t2.000000\twren",
        "\\\t900.000000\t5000.000000",
        "3.000000\t4.000000\towl",
    ]


def test_convert_hardens_and_never_replaces_its_input(cli):
    write("a.txt", "0\t1\tcar\t0.6\n1\t2\tcar\t0.7\n2\t3\tcar\t0.2\n")
    out = cli("labels", "convert", "a.txt", "--threshold", "0.5").out
    assert out == "filename\tonset\toffset\tevent_label\na\t0.000\t2.000\tcar\n"
    assert cli("labels", "convert", "a.txt", "-o", "a.txt").status == 2


def test_check_lists_every_problem_by_row(cli):
    lines = [
        "file,start,end,label",
        "a,0,2,dog",
        "a,1,3,dog",
        "a,5,4,cat",
        "a,x,4,cat",
        "a,6,6,Dog",
        "a,8,20,cat",
        "b",
    ]
    write("e.csv", "\n".join(lines))
    write("d.csv", "filename,duration\na.wav,10\nb.wav,10")
    status, out, _ = cli("labels", "check", "e.csv", "--durations", "d.csv")
    assert status == 1
    for expected in (
        "recordings: 2, recordings without events: 1, events: 4",
        "Warning: e.csv, line 3: it overlaps the 'dog' at e.csv, line 2",
        "Error: e.csv, line 4: the offset 4 is before",
        "Error: e.csv, line 5: the onset is 'x'",
        "Warning: e.csv, line 6: the event has no length",
        "line 6: 'dog', 'Dog' differ only in spelling",
        "Error: e.csv, line 7: the event ends at 20 s",
    ):
        assert expected in out
    facts = cli("labels", "check", write("ok.csv", "\n".join(lines[:3])), "--json").json
    assert facts["labels"] == {
        "dog": {"events": 2, "recordings": 1, "seconds": 4, "median_seconds": 2}
    }
