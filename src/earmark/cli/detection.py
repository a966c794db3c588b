"""`earmark detect`."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from earmark.cli import options, printing
from earmark.errors import AudioError, EarmarkError, some

if TYPE_CHECKING:
    from earmark.events import Events
    from earmark.scores import Scores

FILES_MEASURED = 200  # For more files than this, the bar counts files and not seconds.


def detect(
    audio: Annotated[list[Path], Argument(help="Audio or video files, or folders of them.")],
    model: Annotated[
        list[str] | None,
        Option(
            help="A name from `earmark models list`, or a folder. Several make an ensemble.",
            show_default="builtin",
        ),
    ] = None,
    output: options.Output = None,
    format: options.Format = None,
    scores: Annotated[Path | None, Option(help="Also write frame scores into this folder.")] = None,
    labels: Annotated[str | None, Option(help="Only these labels, with commas between.")] = None,
    threshold: options.Threshold = None,
    decoder: options.DecoderFile = None,
    channel: Annotated[int | None, Option(min=1, help="One channel, from 1, not the mean.")] = None,
    hop: Annotated[float | None, Option(help="Seconds from one window to the next.")] = None,
    stitch: Annotated[Literal["mean", "max"] | None, Option(help="How windows combine.")] = None,
    profile: Annotated[
        Literal["offline", "live"], Option(help="Which of the model's windows and decoders to use.")
    ] = "offline",
    device: Annotated[str, Option(help="cpu, or a PyTorch device such as cuda.")] = "cpu",
    runtime: Annotated[
        Literal["onnx", "torch"] | None,
        Option(help="By default, onnx on the CPU and torch elsewhere."),
    ] = None,
    precision: Annotated[
        Literal["float32", "half", "int8"] | None,
        Option(
            help="By default, float32 on the CPU and half elsewhere. int8 speeds up transformers."
        ),
    ] = None,
) -> None:
    """Find the sounds in recordings."""
    from earmark.api import load_model
    from earmark.audio import AudioStream, stated_duration
    from earmark.cli.output import event_output, refuse_same_folder
    from earmark.formats.score_table import ScoreFolder
    from earmark.names import find_recordings

    if not any(path.exists() for path in audio):
        raise EarmarkError(f"There is no file or folder {some(audio)}.")
    refuse_same_folder(output, scores)
    files = find_recordings(audio)
    detector = load_model(
        model or "builtin", device=device, runtime=runtime, precision=precision, profile=profile
    ).using(labels=labels, threshold=threshold, decoder=decoder, hop=hop, stitch=stitch)
    score_folder = ScoreFolder(scores, files) if scores else None
    sizes = dict.fromkeys(files, 1.0)

    def measure() -> float:
        if len(files) <= FILES_MEASURED:
            sizes.update({n: stated_duration(path) for n, path in files.items() if path.is_file()})
        return sum(sizes.values())

    def work(name: str, stream: AudioStream) -> "Events | AudioError":
        parts = _shown(detector.stream(stream), advance, sizes[name])
        try:
            parts = score_folder.saving(name, parts) if score_folder else parts
            return detector.decoder.decode_stream(parts, name)
        except AudioError as error:
            return error

    failed = 0
    with (
        event_output(output, format, files, [*files.values(), *filter(None, [decoder])]) as send,
        printing.progress(measure) as advance,
    ):
        streams = {name: AudioStream.from_file(path, channel) for name, path in files.items()}
        for result in detector.for_each(work, streams):
            if isinstance(result, AudioError):
                printing.note(f"Failed: {result}")
                failed += 1
            else:
                send(result)
        if failed == len(files):  # An earlier result is worth more than an empty table.
            raise Exit(1)
    if failed:
        printing.note(f"{failed} of {len(files)} recordings failed. The rest are done.")
        raise Exit(1)


def _shown(
    parts: Iterable["Scores"], advance: Callable[[float], None], size: float
) -> Iterator["Scores"]:
    shown = 0.0
    try:
        for part in parts:
            advance(min(part.duration, size) - shown)
            shown = min(part.duration, size)
            yield part
    finally:
        advance(size - shown)
