"""Importing, exporting and downloading. The only server is one that these tests run."""

import http.server
import io
import json
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import start_plain

from earmark.detection.catalogue import PUBLISHED, where_to_find
from earmark.detection.conversion import RULES, _rewritten
from earmark.detection.published import BUILTIN
from earmark.detection.runtimes import import_onnxruntime
from earmark.networks.importing import NETWORKS
from earmark.networks.network import Network

NAME = "frame-mn06"


@pytest.fixture(scope="module")
def tensors():
    """A checkpoint of a network that always hears the first class."""
    network = Network(NETWORKS[NAME], 447)
    network.head.bias.data[0] = 4
    own = {name.removeprefix("backbone."): tensor for name, tensor in network.state_dict().items()}
    return {_rewritten(name, RULES["mobilenet"]): tensor for name, tensor in own.items()}


@pytest.fixture
def server(tensors, monkeypatch):
    torch.save(tensors, buffer := io.BytesIO())

    class Handler(http.server.BaseHTTPRequestHandler):
        body, asked = buffer.getvalue(), []

        def do_GET(self):
            behaviour = self.path.split("/")[1]
            self.asked.append(behaviour)
            self.send_response({"moved": 302, "gone": 404}.get(behaviour, 200))
            self.send_header("Location", self.path.replace("moved", "whole"))
            body = {"whole": self.body, "cut": self.body, "login": b"<html>"}.get(behaviour, b"")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:9999] if behaviour == "cut" else body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.02], daemon=True).start()

        def serve(behaviour, port=running.server_port):
            monkeypatch.setenv("EARMARK_MODEL_MIRROR", f"http://127.0.0.1:{port}/{behaviour}")
            monkeypatch.setenv("no_proxy", "127.0.0.1")
            return Handler

        yield serve
        running.shutdown()


def test_two_processes_download_once(cli, server, example):
    served = server("moved")
    processes = [start_plain(served.body, "detect", example, "--model", NAME) for _ in range(2)]
    first, second = (process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first == second and "0.000\t10.000\tAccelerating, revving, vroom" in first
    again = cli("detect", example, "--model", NAME, "--labels", "accelerating, revving, vroom,Dog")
    assert (again.out, served.asked) == (first, ["moved", "whole"])
    on_disk = [model["name"] for model in cli("models", "list", "--json").json if model["folder"]]
    assert on_disk == ["builtin", NAME]


@pytest.mark.parametrize(
    ("behaviour", "name", "cause"),
    [
        ("cut", NAME, "IncompleteRead"),
        ("gone", NAME, "404"),
        ("login", NAME, "does not match the known hash"),
        *(("whole", name, "does not match the known hash") for name in list(PUBLISHED)[:5]),
        ("offline", NAME, "Failed to establish"),
    ],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_do(
    cli, server, example, cache, behaviour, name, cause
):
    with socket.socket() as closed:  # Bound, so the port is ours, but not listening.
        closed.bind(("127.0.0.1", 0))
        server(behaviour, *[closed.getsockname()[1]] * (behaviour == "offline"))
        status, _, err = cli("detect", example, "--model", name)
    assert status == 2 and cause in err
    assert PUBLISHED[name].address in err and f"earmark models import {name} FILE" in err
    assert all(path.suffix == ".lock" or path.name == "graphs" for path in cache.iterdir())


def test_import_names_every_faulty_tensor(cli, tensors):
    faulty = {name: t for name, t in tensors.items() if not name.startswith("features.0.1.run")}
    faulty |= {
        "extra.a": torch.ones(1),
        "extra.b": torch.ones(1),
        "strong_head.bias": torch.ones(9),
        "features.0.1.bias": tensors["features.0.1.bias"] / 0,
    }
    torch.save(faulty, "a.pt")
    status, _, err = cli("models", "import", NAME, "a.pt", "-o", "m")
    assert status == 2 and not Path("m").exists()
    assert "Missing: features.0.1.running_mean, features.0.1.running_var." in err
    assert "Of another shape: strong_head.bias [9]." in err and "Surplus: extra.a, extra.b." in err
    assert "Not finite: features.0.1.bias." in err


def test_what_needs_pytorch_says_so(cli, monkeypatch):
    torch.save({"model": {}}, "a.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    for arguments in (("beats", "a.pt"), ("dcase2024", "a.pt", "--backbone", "a.pt")):
        assert 'pip install ".[train]"' in cli("models", "import", *arguments, "-o", "m").err


@pytest.mark.parametrize(
    ("label", "advice"),
    [
        ("gunshots", "--model fmn10-tf has 'Gunshot, gunfire', and `earmark find` learns"),
        ("electric_shaver_toothbrush", "--model dcase2024 has 'Electric_shaver_toothbrush'"),
        ("pipistrelle", ". `earmark find` learns"),
    ],
)
def test_a_label_that_builtin_lacks_is_found_elsewhere(cli, example, label, advice):
    status, _, err = cli("detect", example, "--labels", f"dog,{label}")
    assert status == 2 and advice in err


def test_no_other_model_is_named_to_one_that_has_the_sound():
    assert "--model" not in where_to_find("gunshots", PUBLISHED["beats"].labels)


def test_import_replaces_nothing(cli):
    Path("m").mkdir()
    Path("m/mine.txt").touch()
    assert "already exists" in cli("models", "import", NAME, "a.pt", "-o", "m").err
    assert Path("m/mine.txt").exists()


def test_an_exported_file_stands_alone(cli, builtin):
    os.link(shutil.copytree(BUILTIN, Path("m")) / "weights.safetensors", "as uv installs it")
    assert cli("models", "export", "m", "-o", "b.onnx").status == 0
    session = import_onnxruntime().InferenceSession(Path("b.onnx").read_bytes())
    samples = np.random.default_rng(0).normal(0, 0.1, (3, 6400)).astype(np.float32)
    logits, embeddings = session.run(None, {"samples": samples})
    assert logits == pytest.approx(builtin.runtime(samples), abs=1e-4) and embeddings.shape == (
        3,
        10,
        192,
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == list(builtin.labels)


@pytest.mark.parametrize("name", ["weights.safetensors", "model.onnx", "model.json"])
@pytest.mark.parametrize("share", [0, 0.5, 0.9999])
def test_a_model_that_was_cut_off_is_named_as_damaged(cli, name, share):
    file = shutil.copytree(BUILTIN, Path("m")) / name
    os.truncate(file, int(share * (file.stat().st_size - 2)))
    for command in (("export", "m", "-o", "b.onnx"), ("info", "m")):
        status, _, err = cli("models", *command)
        assert status == 2 and "Error: m/" in err and not Path("b.onnx").exists()


def test_list_and_info_download_nothing(cli, cache):
    assert all(name in cli("models", "list").out for name in ("builtin", *PUBLISHED))
    out = cli("models", "info", "FMN10_TF").out
    assert all(text in out for text in ("classes: 447", "0.4525", "MIT", "github.com", "macs: 1,"))
    assert "--backbone" in cli("detect", __file__, "--model", "dcase2024").err
    assert [path.name for path in cache.iterdir()] == ["graphs"]  # Every test has that.
