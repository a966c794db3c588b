"""`earmark tune` and `earmark decode`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from earmark.cli import options, printing
from earmark.errors import EarmarkError

if TYPE_CHECKING:
    from earmark.decoding.tuning import Tuning

ScoresPath = Annotated[
    Path, Argument(metavar="SCORES", description="A folder of frame scores, or one file.")
]


@options.passing_on(
    {
        "durations": options.Durations,
        "metric": Annotated[
            str | None, Option(description="What to tune for.", show_default="psds1")
        ],
        "false_alarms": Annotated[
            float | None,
            Option(
                description="Set thresholds for at most this many an hour in each class, "
                "not for F1."
            ),
        ],
        "sharing": Annotated[
            Literal["auto", "shared", "per-class"] | None,
            Option(
                description="One rule for all classes, or one each.",
                show_default="by cross-validation",
            ),
        ],
        "folds": Annotated[
            int | None, Option(description="Of cross-validation.", show_default="5")
        ],
        "seed": Annotated[
            int | None, Option(description="Of the split into folds.", show_default="0")
        ],
        "metadata": options.Metadata,
        "group": options.Group,
        "label_column": options.LabelColumn,
        "label_names": options.LabelNames,
        "reviewed": options.Reviewed,
        **options.TOLERANCES,
    }
)
def tune(
    reference: options.ReferencePath,
    scores: ScoresPath,
    output: Annotated[
        Path, Option("--output", "-o", description="A .json file, or a model folder.")
    ],
    grid: Annotated[
        Literal["wide", "standard", "median", "live"],
        Option(
            description="The rules to try. In a model folder, live sets the live profile's decoder."
        ),
    ] = "wide",
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Find the decoder and thresholds that suit a system's scores."""
    from earmark.decoding import tuning
    from earmark.detection.manifest import MANIFEST, replace_rules

    is_model = (output / MANIFEST).is_file()
    if not is_model and (output.suffix.lower() != ".json" or output.name == MANIFEST):
        raise EarmarkError(
            f"{output} is neither a model folder nor a name for a decoder's .json file. For a "
            "model that has a name, write decoder.json, and give that to detect's --decoder."
        )
    if output.resolve() == reference.resolve():
        raise EarmarkError(f"Writing to {output} would replace the reference. Choose another name.")
    result = tuning.tune(reference, scores, grid=grid, **options.given(settings))
    if is_model:
        replace_rules(output, "live" if grid == "live" else "offline", result.decoder)
    else:
        result.decoder.save(output)
    printing.notes(result.notes)
    if json:
        chosen = result.figures[result.sharing]
        printing.as_json(chosen | vars(result) | {"decoder": result.decoder.model_dump()})
    else:
        _show(result)


def _show(result: Tuning) -> None:
    rows = [
        (kind + " (chosen)" * (kind == result.sharing), *map(printing.figure, values.values()))
        for kind, values in result.figures.items()
    ]
    printing.table([result.metric, "in-sample", "cross-validated"], rows)
    printing.say()
    rules = []
    for label, rule in result.decoder.labels.items():
        limits = (rule.absolute, rule.relative) if rule.method == "boxes" else (None, None)
        numbers = (rule.length, *limits, rule.threshold, result.false_alarms[label])
        rules.append(
            (label, rule.method, *map(printing.figure, numbers, (2, 2, 2, 3, 1), strict=True))
        )
    header = ["label", "method", "length", "absolute", "relative", "threshold", "false alarms/h"]
    printing.table(header, rules, left=2)


def decode(
    source: ScoresPath,
    decoder: options.DecoderFile = None,
    threshold: options.Threshold = None,
    output: options.Output = None,
    format: options.Format = None,
    scores: Annotated[
        Path | None, Option(description="Also write the post-processed scores into this folder.")
    ] = None,
) -> None:
    """Turn stored frame scores into events."""
    from earmark.cli.output import event_output, refuse_same_folder
    from earmark.decoding.decoder import Decoder
    from earmark.formats.score_table import ScoreFolder, open_scores

    rules = (Decoder.load(decoder) if decoder else Decoder()).with_threshold(threshold)
    stored = open_scores(source)
    refuse_same_folder(output, scores)
    home = (source if source.is_dir() else source.parent).resolve()
    inside = [p for p in (output, scores) if p and Path(p).resolve().is_relative_to(home)]
    if any(source.is_dir() or Path(path).resolve() == home for path in inside):
        raise EarmarkError(f"{inside[0]} lies among the scores that are read. Write elsewhere.")
    folder = ScoreFolder(scores, stored) if scores else None
    with event_output(output, format, stored, [source, *filter(None, [decoder])]) as send:
        for name, own in stored.items():
            try:
                send(rules.decode_stream([own], name))
            except EarmarkError as error:
                raise EarmarkError(f"{name}: {error}") from None
            if folder:
                folder.write(name, rules.process(own))
