"""The `earmark` command: parse, call, print. Each command imports its libraries when it runs."""

import atexit
import gc
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from earmark import __version__
from earmark.cli import (
    challenges,
    decoding,
    detection,
    evaluation,
    labels,
    live,
    models,
    reports,
    synthesis,
    training,
)
from earmark.cli.printing import note
from earmark.errors import AudioError, EarmarkError, EarmarkWarning

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)
app.command()(detection.detect)
app.command()(live.listen)
app.command()(reports.report)
app.command()(reports.summary)
app.command()(reports.clips)
app.command()(evaluation.evaluate)
app.command()(evaluation.compare)
app.command()(decoding.tune)
app.command()(decoding.decode)
app.command()(training.train)
app.command()(synthesis.synth)
app.command()(challenges.data)
app.command()(challenges.submit)
app.add_typer(labels.app, name="labels")
app.add_typer(models.app, name="models")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"earmark {__version__}")
        raise typer.Exit


@app.callback()
def _earmark(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, description="Print the version.")
    ] = False,
) -> None:
    """Find which sounds occur in a recording, and when."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _skip_last_collection() -> None:
    """Searching the libraries' objects for garbage at exit takes a tenth of a short command.

    PyTorch needs that search: it loads Triton, which reports each object that is left as a leak.
    """
    if "torch" not in sys.modules:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when done, 1 when some input failed, and 2 when the call was wrong."""
    atexit.register(_skip_last_collection)
    log = logging.getLogger("earmark")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)
    # What goes to a pipe is a file's content, whatever the locale.
    encoding = None if sys.stdout.isatty() else "utf-8"
    sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", EarmarkWarning)
            warnings.showwarning = lambda message, *_, **__: note(f"Note: {message}")
            app(arguments, prog_name="earmark")
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (EarmarkError, OSError) as error:
        note(f"Error: {error}")
        sys.exit(1 if isinstance(error, AudioError) else 2)
