"""Settings, whether they are stored in a file or given to a job. An unknown key is an error."""

import inspect
import json
import tomllib
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from inspect import Parameter
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationError

from earmark.errors import EarmarkError
from earmark.files import PathLike, writing

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch.nn import Module

    from earmark.decoding.decoder import Decoder
    from earmark.detection.model import Model
    from earmark.events import Events
    from earmark.metrics.trees import OperatingPoints
    from earmark.scores import Scores


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    newest_format: ClassVar[int] = 1

    @classmethod
    def parse(cls, data: Any, where: object) -> Self:
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > cls.newest_format:
            raise EarmarkError(
                f"{where} has format version {version}, and this Earmark reads up to "
                f"{cls.newest_format}. Upgrade Earmark."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"])) or "the settings"
            value = "" if problem["type"] == "missing" else f" = {problem['input']!r:.60}"
            raise EarmarkError(f"{where}: {key}{value}: {problem['msg']}.") from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.parse(read_settings(Path(path)), path)

    def changed(self, **changes: Any) -> Self:
        """A copy with the changes that are not None, checked like a file."""
        given = {key: value for key, value in changes.items() if value is not None}
        return self.parse(dict(self) | given, "Option")

    def given(self) -> dict[str, Any]:
        """The settings that were set, as keywords for a call."""
        return {name: getattr(self, name) for name in self.model_fields_set}


class StoredSettings(Settings):
    """Settings that Earmark also writes."""

    def save(self, path: str | Path) -> None:
        with writing(Path(path)) as file:
            file.write(self.model_dump_json(indent=2) + "\n")


def overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, except that an architecture of another `name` replaces one."""
    merged = dict(under)
    for key, value in over.items():
        below = merged.get(key)
        merged[key] = value
        if isinstance(value, Mapping) and isinstance(below, Mapping):
            names = {own["name"] for own in (value, below) if "name" in own}
            if key != "architecture" or len(names) < 2:
                merged[key] = overlaid(below, value)
    return merged


def with_changes(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `changes` may be dotted, as loop.batch is."""
    for key, value in changes.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = overlaid(settings, value)
    return dict(settings)


def read_settings(path: Path) -> Any:
    """A JSON file, or a TOML file by its extension."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise EarmarkError(f"{path} cannot be read: {error}.") from None


def parse_change(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = map(str.strip, text.partition("="))
    if not (key and equals):
        raise EarmarkError(f"Write {text!r} as KEY=VALUE, such as loop.batch=8.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


# The settings of Earmark's jobs. Each is declared once, here. The keywords of the Python call, the
# flags of the command and the manual's reference all come from these classes.

type ModelLike = PathLike | Sequence[PathLike] | Model | Module
type StartLike = PathLike | Module
type Examples = PathLike | Events | Sequence[PathLike | Events]
type DecoderLike = PathLike | Decoder
type EventsLike = PathLike | Events | DataFrame | Mapping[str, list[tuple[float, float, str]]]
type ScoresLike = PathLike | Scores | Mapping[str, Scores | DataFrame]
type EstimateLike = EventsLike | ScoresLike | OperatingPoints
type TableLike = PathLike | DataFrame | Mapping[str, Any]
type Names = str | Sequence[str]  # A list, or one string with commas between.
type ProfileName = Literal["offline", "live"]
_BOUT_GAP = "The most seconds that may lie between a bout's events."


@dataclass(frozen=True)
class Flag:
    """How a setting looks on the command line, where that differs from Python."""

    type: Any = None  # What the flag takes. The job itself then checks what Python gives.
    names: tuple[str, ...] = ()
    metavar: str | None = None
    python_only: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return handler(Any if self.type else source)


def with_settings[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Let callers give each field of a function's `settings` as a keyword of its own.

    The function gets them checked, and `help` lists them. None stands for the default.
    """
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    model: type[Settings] = signature.parameters["settings"].annotation
    others = [p for p in signature.parameters.values() if p.name != "settings"]

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        passed = {p.name: keywords.pop(p.name) for p in others if p.name in keywords}
        given = {name: value for name, value in keywords.items() if value is not None}
        return function(*arguments, **passed, settings=model.parse(given, "Option"))

    fields = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
        for name, field in model.model_fields.items()
    ]
    call.__signature__ = signature.replace(parameters=[*others, *fields])  # type: ignore[attr-defined]
    call.settings = model  # type: ignore[attr-defined]
    entries = (f"{name}: {field.description}" for name, field in model.model_fields.items())
    lines = (fill(entry, 96, initial_indent="  ", subsequent_indent="      ") for entry in entries)
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])
    return call


class ModelSettings(Settings):
    """Which model listens, and how its scores become events."""

    model: Annotated[ModelLike, Flag(list[str], metavar="<name|path>")] = Field(
        "builtin",
        description="A name from `earmark models list`, or a model's folder. "
        "Several make an ensemble.",
    )
    labels: Annotated[Names | None, Flag(str)] = Field(
        None, description="Detect only these labels, with commas between them."
    )
    threshold: float | None = Field(
        None,
        description="One threshold for all labels, in place of the model's own. "
        "0 gives every event box with its confidence.",
    )
    decoder: Annotated[DecoderLike | None, Flag(Path)] = Field(
        None, description="A decoder file from `earmark tune`."
    )
    channel: int | None = Field(
        None, ge=1, description="Use this channel, counted from 1, and not the mean of all."
    )
    hop: float | None = Field(
        None, description="The seconds from one window to the next, in place of the model's own."
    )
    profile: ProfileName = Field(
        "offline", description="Which of the model's two sets of windows and decoder to use."
    )
    device: str = Field("cpu", description="cpu, or a PyTorch device such as cuda.")


class ListenSettings(ModelSettings):
    profile: ProfileName = Field(
        "live", description=ModelSettings.model_fields["profile"].description
    )
    microphone: str | None = Field(
        None, description="The microphone's number or part of its name. By default, the system's."
    )
    rate: int | None = Field(
        None, ge=1000, description="The stream is bare 16-bit mono samples at this rate."
    )
    per: Literal["event", "bout"] | None = Field(
        None, description="Report each event, or each bout. By default, bout if you give its gap."
    )
    bout_gap: float = Field(60.0, ge=0, le=1e8, description=_BOUT_GAP)
    exec: Annotated[str | Sequence[str] | None, Flag(str, metavar="COMMAND")] = Field(
        None,
        description="Run this program, without a shell, for each event or bout. The facts are in "
        "its environment, such as EARMARK_LABEL, and on its standard input as JSON.",
    )
    exec_on: Literal["open", "close", "both"] = Field(
        "open", description="Run the program when an event opens, when it closes, or both."
    )
    exec_timeout: float = Field(
        30.0, gt=0, le=86400, description="End the program after so many seconds."
    )
    clips: Path | None = Field(None, description="Save each event or bout into this folder.")
    clip_before: float = Field(
        5.0, ge=0, le=600, description="The seconds before the onset with which a clip begins."
    )
    clip_megabytes: float = Field(
        1000.0, gt=0, description="The most that the clips may take. The oldest are deleted."
    )

    @property
    def gap(self) -> float | None:
        """The gap within a bout, or None if single events are reported."""
        per = self.per or ("bout" if "bout_gap" in self.model_fields_set else "event")
        return self.bout_gap if per == "bout" else None


class OutputSettings(Settings):
    """Where events are written."""

    output: Annotated[PathLike | None, Flag(str, ("--output", "-o"))] = Field(
        None, description="A file, or a folder (end it with /) for one file a recording."
    )
    format: str | None = Field(
        None,
        description="tsv, csv, json, audacity, raven or label-studio. "
        "By default, the file's name says which.",
    )
    overwrite: bool = Field(
        False, description="Also replace files that Earmark did not write, or that were edited."
    )


class DetectSettings(OutputSettings, ModelSettings):
    scores: Path | None = Field(None, description="Also write the frame scores into this folder.")
    score_format: Literal["tsv", "npz"] = Field(
        "tsv", description="npz is binary, takes a third of the space, and is quicker."
    )
    stitch: Literal["mean", "max"] | None = Field(
        None, description="How overlapping windows are combined, in place of the model's own way."
    )
    runtime: Literal["onnx", "torch"] | None = Field(
        None, description="By default, onnx on the CPU and torch on any other device."
    )
    precision: Literal["float32", "half", "int8"] | None = Field(
        None,
        description="By default, float32 on the CPU and half on any other device. "
        "int8 speeds up transformers.",
    )
    cluster: str | None = Field(None, description="Send the work to this Dask scheduler's address.")
    skip_bad: Annotated[bool, Flag(python_only=True)] = Field(
        False,
        description="Warn of a recording that cannot be read and go on, as the command does.",
    )
    processes: Annotated[bool, Flag(python_only=True)] = Field(
        False,
        description="Spread a large job over processes, as the command does. Your script then "
        'needs `if __name__ == "__main__":`, because each process imports it.',
    )


class FindSettings(OutputSettings):
    like: Annotated[Examples | None, Flag(list[Path])] = Field(
        None,
        description="The examples: label files or a folder of them, or a folder with a subfolder "
        "of clips for each class. It can be given several times.",
    )
    suggest: int | None = Field(
        None,
        ge=1,
        description="Give instead so many unjudged spans whose verdicts would teach it most.",
    )
    save: Path | None = Field(
        None, description="Also save what was learnt as a model folder, for detect and listen."
    )
    model: Annotated[PathLike, Flag(str, metavar="<name|path>")] = Field(
        "builtin", description="The model whose embeddings are used, by its name or its folder."
    )
    labels: Annotated[Names | None, Flag(str)] = Field(
        None, description="Look only for these of the examples' labels, with commas between them."
    )
    label_column: str | None = Field(
        None, description="The column or tier of the examples that holds the labels."
    )
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Keep the events with a higher confidence. find puts its own threshold at 0.5.",
    )


class CountingSettings(Settings):
    """Which events of a table are used."""

    labels: Annotated[Names | None, Flag(str)] = Field(
        None, description="Use only these labels, with commas between them."
    )
    threshold: float | None = Field(
        None,
        description="Use only events with a higher confidence. "
        "By default that is 0.5, unless the table was thresholded already.",
    )


class ClipSettings(CountingSettings):
    """Which events are cut out of their recordings, and how generously."""

    pad: float = Field(
        0.5, ge=0, le=600, description="The seconds to keep before and after each event."
    )


class ReportSettings(Settings):
    """What a report shows beside the detections."""

    reference: Annotated[Any, Flag(Path)] = Field(
        None, description="The true labels, by which to judge the estimate."
    )
    decoder: Annotated[DecoderLike | None, Flag(Path)] = Field(
        None, description="A decoder file from `earmark tune`, to turn frame scores into events."
    )
    threshold: float | None = Field(
        None, ge=0, le=1, description="The confidence at which the slider starts."
    )
    overwrite: bool = Field(False, description=OutputSettings.model_fields["overwrite"].description)


class ReviewSettings(Settings):
    """Where a review keeps its verdicts, and how it is served."""

    labels: Path | None = Field(
        None,
        description="The folder for your verdicts and your model. "
        "By default it is AUDIO.labels, beside the audio.",
    )
    threshold: float | None = Field(
        None, ge=0, le=1, description=ReportSettings.model_fields["threshold"].description
    )
    model: Annotated[PathLike, Flag(str, metavar="<name|path>")] = Field(
        "builtin", description="The model whose embeddings are used to find more."
    )
    suggest: int = Field(20, ge=1, le=10_000, description="How many spans each search suggests.")
    port: int | None = Field(
        None, ge=1, le=65535, description="The port on 127.0.0.1. By default, any that is free."
    )
    browser: Annotated[bool, Flag(names=("--browser/--no-browser",))] = Field(
        True, description="Open the page in your browser, or only print its address."
    )


class SummarySettings(CountingSettings):
    per: Literal["bout", "hour", "day", "night"] | None = Field(
        None,
        description="What a row stands for. A night runs from noon to noon. "
        "By default, hour for up to two days of recordings, and else day.",
    )
    bout_gap: float = Field(60.0, ge=0, le=1e8, description=_BOUT_GAP)
    audio: Path | None = Field(
        None, description="The folder of recordings, for their metadata and their lengths."
    )
    start: Annotated[str | datetime | None, Flag(str)] = Field(
        None, description="When the one recording began, such as 2026-03-14T02:10."
    )
    timezone: str | None = Field(
        None, description="The zone to show times in, such as Europe/Vienna, UTC or +02:00."
    )
    recorder_timezone: str | None = Field(
        None, description="The zone of start times that state none. By default, the one shown."
    )
    verdicts: Annotated[EventsLike | None, Flag(Path)] = Field(
        None,
        description="The verdicts of `earmark review` on these events, or their folder. "
        "By default, those in AUDIO.labels.",
    )
    levels: bool = Field(False, description="Measure A-weighted sound levels in the audio.")
    calibration: float | None = Field(
        None,
        ge=-200,
        le=300,
        description="Add so many decibels to the levels, which turns dBFS into dB SPL.",
    )
    channel: int | None = Field(
        None, ge=1, description="Measure this channel, counted from 1, and not the mean of all."
    )


class SynthSettings(Settings):
    """Which scenes are mixed, and from which clips."""

    backgrounds: Path | None = Field(
        None, description="A folder of ambience. Without it, scenes get steady noise."
    )
    others: Path | None = Field(None, description="A folder of clips of no label to mix in.")
    labels: Annotated[Names | None, Flag(str)] = Field(
        None, description="Use only these labels, with commas between them."
    )
    recipe: Annotated[PathLike, Flag(str)] = Field(
        "desed", description="The kind of scenes: desed, varied, dcase2017-task2 or a TOML file."
    )
    count: int | None = Field(
        None, description="How many scenes to make. By default it is the recipe's, usually 100."
    )
    seed: int | None = Field(
        None, description="A seed gives the same scenes. By default it is the recipe's, usually 0."
    )
    split: Literal["train", "validation", "test"] | None = Field(
        None, description="Use only this part of the clips. The parts share no source."
    )
    settings: Annotated[Mapping[str, Any] | None, Flag(python_only=True)] = Field(
        None, description='Changes to the recipe\'s keys, such as {"scenes.seconds": 20}.'
    )
    record: Path | None = Field(
        None, description="Make the scenes of this scenes.jsonl again, from the same clips."
    )
    stems: bool = Field(False, description="Also write each sound of a scene by itself.")
    workers: int | None = Field(
        None, ge=1, description="How many threads mix scenes. By default there is one a core."
    )


class ReferenceSettings(Settings):
    """How a reference is read, and what else is known about its recordings."""

    durations: Annotated[TableLike | None, Flag(Path)] = Field(
        None, description="A table of filename and duration, or the folder of audio."
    )
    label_column: str | None = Field(
        None, description="The column or tier of the reference that holds the labels."
    )
    label_names: Annotated[PathLike | Mapping[str, str] | None, Flag(Path)] = Field(
        None, description="A table that renames the reference's labels: an id and a name a line."
    )
    reviewed: Annotated[EventsLike | None, Flag(Path)] = Field(
        None, description="A label file of the spans that were reviewed. Other time is not scored."
    )
    metadata: Annotated[TableLike | None, Flag(Path)] = Field(
        None, description="A table about the recordings, which has a filename column."
    )
    group: str | None = Field(
        None, description="Keep recordings together that share a value in this metadata column."
    )


class Tolerances(Settings):
    """Every number that a metric depends on."""

    segment: float = Field(1.0, ge=1e-3, le=1e8, description="The length of a segment in seconds.")
    collar: float = Field(
        0.2, ge=0, le=1e8, description="In event_ metrics, an onset may be out by so many seconds."
    )
    offset_collar: float | None = Field(
        None, ge=0, le=1e8, description="An offset may be out by this much. By default, the collar."
    )
    offset_ratio: float = Field(
        0.2, ge=0, le=1e3, description="An offset may also be out by this share of the event."
    )
    onset_collar: float = Field(
        0.5, ge=0, le=1e8, description="In onset_ metrics, an onset may be out by so many seconds."
    )
    iou: float = Field(
        0.3,
        ge=0,
        lt=1,
        description="In iou_ metrics, the intersection over union must exceed this.",
    )
    matching: Literal["optimal", "greedy"] = Field(
        "optimal", description="How detections and references are paired at a fixed threshold."
    )
    dtc: float | None = Field(
        None,
        gt=0,
        le=1,
        description="References must cover this share of a detection. Each metric has a default.",
    )
    gtc: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Detections must cover this share of a reference. Each metric has a default.",
    )
    cttc: float = Field(
        0.3,
        gt=0,
        le=1,
        description="A false alarm is a cross-trigger if another class covers this share of it.",
    )
    alpha_ct: float | None = Field(
        None,
        ge=0,
        description="The cost of cross-triggers in PSDS. By default, 0.5 in psds2 and else 0.",
    )
    alpha_st: float = Field(1.0, ge=0, description="The cost of deviation across classes in PSDS.")
    max_rate: float = Field(
        100.0, gt=0, le=1e9, description="PSDS spans up to so many false alarms an hour."
    )
    max_fpr: float = Field(
        0.1, gt=0, le=1, description="mpauc spans up to this false-positive rate."
    )
    psds_needs_events: Annotated[
        bool, Flag(names=("--psds-needs-events/--no-psds-needs-events",))
    ] = Field(False, description="Leave recordings without events out of PSDS, as DCASE 2024 did.")


class IntervalSettings(Settings):
    """How confidence intervals are made."""

    interval: Literal["bootstrap", "jackknife"] | None = Field(
        None, description="Give confidence intervals by this method."
    )
    resamples: int = Field(
        1000,
        ge=1,
        le=1_000_000,
        description="The bootstrap draws so many resamples. Setting this asks for intervals.",
    )
    unit: Literal["recording", "segment"] = Field(
        "recording",
        description="What the jackknife leaves out. segment gives the intervals of DCASE 2017.",
    )
    level: float = Field(0.95, gt=0, lt=1, description="The confidence level of the intervals.")
    seed: int = Field(0, ge=0, description="The seed of the bootstrap's draws.")


class ResultSettings(Settings):
    """Which figures and plots an evaluation gives."""

    metrics: Annotated[Names | None, Flag(str)] = Field(
        None,
        description="The metrics, such as psds1,event_f1. By default, the estimate decides.",
    )
    protocol: str | None = Field(
        None,
        description="Score as a challenge does: dcase2017-task2, dcase2017-task3, "
        "dcase2017-task4, dcase2024 or realdesed.",
    )
    maestro: Annotated[EventsLike | None, Flag(Path)] = Field(
        None, description="MAESTRO's reference, from which dcase2024 takes its segment metrics."
    )
    threshold: float | None = Field(
        None,
        description="F1 and error rates count the scores over this. "
        "By default that is 0.5, unless the estimate was thresholded already.",
    )
    decoder: Annotated[DecoderLike | None, Flag(Path)] = Field(
        None,
        description="Decode frame scores by these rules first. PSDS and mpAUC then sweep its "
        "threshold, and F1 and error rates count the events that it gives.",
    )
    labels: Annotated[Names | None, Flag(str)] = Field(
        None, description="Score only these classes, with commas between them."
    )
    by: str | None = Field(
        None, description="Also give results for each value in this metadata column."
    )
    plots: Path | None = Field(None, description="Write plots as PNG files into this folder.")
    overwrite: bool = Field(False, description=OutputSettings.model_fields["overwrite"].description)


class EvaluateSettings(Tolerances, IntervalSettings, ReferenceSettings, ResultSettings):
    """The settings of `evaluate` and `compare`."""


class SearchSettings(Settings):
    """What tuning tries, and how it chooses."""

    metric: str = Field("psds1", description="The metric to tune for.")
    grid: Literal["wide", "standard", "median", "live"] = Field(
        "wide",
        description="The set of rules to try. In a model folder, live tunes the live profile.",
    )
    sharing: Literal["auto", "shared", "per-class"] = Field(
        "auto",
        description="One rule for all classes, or one for each. auto chooses by cross-validation.",
    )
    false_alarms: float | None = Field(
        None,
        ge=0,
        description="Set each class's threshold for at most so many false alarms an hour, "
        "and not for the best F1.",
    )
    folds: int = Field(5, ge=2, le=100, description="Cross-validation uses so many folds.")
    seed: int = Field(0, ge=0, description="The seed of the split into folds.")


class TuneSettings(Tolerances, ReferenceSettings, SearchSettings):
    """The settings of `tune`."""


class TrainSettings(Settings):
    """The common choices of a training run. Any other key of a recipe goes into `settings`."""

    minutes: float | None = Field(
        None,
        description="The time for the whole run, from reading the audio to saving the model. "
        "By default 10, unless steps or epochs end the run.",
    )
    steps: int | None = Field(
        None, description="Train for this many steps. The same seed then gives the same model."
    )
    start_from: Annotated[StartLike | None, Flag(str)] = Field(
        None,
        description="The name or folder of the model to begin with, hf:NAME for an encoder from "
        "Hugging Face, or none for random weights. In Python it can be a torch.nn.Module. "
        "By default builtin, unless the recipe describes a network.",
    )
    partial_labels: bool = Field(
        False, description="Take time that is not marked as unknown, and not as free of events."
    )
    reviewed: Path | None = Field(
        None, description="A label file of the spans in which every event was marked."
    )
    label_column: str | None = Field(None, description="The column or tier that holds the labels.")
    recipe: Annotated[PathLike | None, Flag(str)] = Field(
        None, description="The name of a published system, or a TOML file of settings."
    )
    variants: Annotated[Sequence[str] | None, Flag(list[str], ("--variant",), "<name>")] = Field(
        None, description="Lay these variants of the recipe over it, in order."
    )
    settings: Annotated[Mapping[str, Any] | None, Flag(list[str], ("--set",), "KEY=VALUE")] = Field(
        None,
        description="Change any key of the recipe, such as loop.batch=8. "
        'In Python that is {"loop.batch": 8}.',
    )
    runs: int | None = Field(None, description="Train this many models, each with the next seed.")
    seed: int = Field(0, ge=0, lt=2**63, description="The seed of all that is random in the run.")
    device: str | None = Field(
        None, description="cpu, cuda or mps. By default cuda if there is such a GPU, and else cpu."
    )
