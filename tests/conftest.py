import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from data_server import DataServer
from hypothesis import HealthCheck, settings
from strict.sitecustomize import DEPRECATIONS, OWN_MODULES

import earmark
from earmark.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests' networks are tiny, and several tests run at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")

ROOT = Path(__file__).parent.parent
STRICT = ROOT / "tests/strict"

# Python runs that folder's sitecustomize.py in every process that a test starts.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STRICT), os.getenv("PYTHONPATH")]))


def pytest_configure(config):
    """pytest resets the warning filters around each test, so it is given the same ones."""
    for category in DEPRECATIONS:
        config.addinivalue_line("filterwarnings", f"error::{category.__name__}:{OWN_MODULES}")


@pytest.fixture(scope="session")
def graphs(tmp_path_factory, worker_id):
    """Tracing a network takes seconds, so all tests share that part of the cache."""
    home = tmp_path_factory.getbasetemp()
    folder = (home if worker_id == "master" else home.parent) / "graphs"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_users_cache(graphs):
    """For the fixtures that outlast a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EARMARK_CACHE", str(graphs.parent))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, graphs, monkeypatch):
    """No test touches the user's cache, and none can reach a real download."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "graphs").symlink_to(graphs)
    monkeypatch.setenv("EARMARK_CACHE", str(folder))
    monkeypatch.setenv("EARMARK_MODEL_MIRROR", "disabled://")
    monkeypatch.setenv("EARMARK_DATA_MIRROR", "disabled://")
    return folder


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("EARMARK_TEST_DATA", ROOT.parent / "shared"))
    if not (folder / "metrics").is_dir():
        pytest.skip("needs the data that EARMARK_TEST_DATA names")
    return folder


@pytest.fixture(scope="session")
def desed(shared, tmp_path_factory):
    """The DESED validation set's reference, durations, and two folders of frame scores."""
    folder = tmp_path_factory.mktemp("desed")
    for name, flags in (("distinct", []), ("ties", ["--ties"])):
        command = [sys.executable, shared / "metrics/unpack.py", folder / name, *flags]
        subprocess.run(command, check=True)
    return {
        "reference": shared / "metrics/desed/validation.tsv",
        "durations": shared / "metrics/desed/validation_durations.tsv",
        "distinct": folder / "distinct",
        "ties": folder / "ties",
    }


@pytest.fixture(scope="session")
def builtin():
    return earmark.load_model()


@pytest.fixture(scope="session")
def example():
    return ROOT / "examples/example.flac"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in the test's folder. Any error but the user's own fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (program := next(filter(None, programs), None)):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tabs(browser):
    from pages import Tabs

    with Tabs(browser) as opened:
        yield opened


@pytest.fixture
def zenodo(monkeypatch):
    """A server on the loopback address that answers as Zenodo does."""
    with DataServer() as server:
        monkeypatch.setenv("EARMARK_DATA_MIRROR", server.address)
        monkeypatch.setattr("earmark.recipes.datasets.PAUSES", (0, 0, 0))
        yield server
