"""Where each data set is, and how it is laid out."""

from dataclasses import dataclass, field

_TASK4 = (
    "https://raw.githubusercontent.com/ankitshah009/"
    "Task-4-Large-scale-weakly-supervised-sound-event-detection-for-smart-cars/"
    "96dc262e3869580c0ff4c4de622995a8e3573ad9/groundtruth_release/"
)
_YOUTUBE = "The audio is from YouTube, and each video has its own terms."
_TUT = "Tampere University of Technology; non-commercial use only, as its licence file says."


@dataclass(frozen=True)
class Record:
    """The files of a Zenodo record that match a pattern. Zenodo lists their checksums."""

    number: int
    pattern: str = "*"
    into: str = "."  # {stem} stands for the file's name without its extension.


@dataclass(frozen=True)
class Listed:
    """A file that is not on Zenodo."""

    address: str
    md5: str


@dataclass(frozen=True)
class DataSet:
    title: str
    licence: str
    parts: tuple[Record | Listed, ...]
    # For each table that names recordings, where their audio is. Both may hold wildcards.
    lists: dict[str, str] = field(default_factory=dict)


DATA_SETS = {
    "dcase2017-task2": DataSet(
        "TUT Rare Sound Events 2017 (Diment, Mesaros, Heittola and Virtanen)",
        f"{_TUT} The events are from Freesound, each with its own licence.",
        (Record(401395, "*.doc.zip"), Record(401395, "*_data*"), Record(1160455)),
        {"**/mixture_data/*/*/meta/event_list_*.csv": "**/mixture_data"},
    ),
    "dcase2017-task3": DataSet(
        "TUT Sound Events 2017 (Heittola, Mesaros and Virtanen)",
        _TUT,
        (Record(814831, "*.zip"), Record(1040179, "*.zip")),
        {"**/evaluation_setup/street*_evaluate.txt": "."},
    ),
    "dcase2017-task4": DataSet(
        "DCASE 2017 task 4, smart cars (CMU and Inria)",
        f"The labels are Apache 2.0, from AudioSet (Google, CC BY 4.0). {_YOUTUBE}",
        tuple(
            Listed(f"{_TASK4}groundtruth_{name}_set.csv", md5)
            for name, md5 in {
                "weak_label_training": "1a98a76221fa5b5a85aaee9dbf02a2bf",
                "weak_label_testing": "b742b4d6517c82595e09a65d470ff811",
                "strong_label_testing": "da6079ac7c196c679b450cefdd0e8700",
                "strong_label_evaluation": "e054443c549385fed163b4f63040e703",
            }.items()
        ),
        {"groundtruth_weak_label_training_set.csv": "audio", "groundtruth_strong_*.csv": "audio"},
    ),
    "desed": DataSet(
        "DESED (Turpault, Serizel, Salamon and Shah)",
        f"As each Zenodo record states. {_YOUTUBE}",
        (
            Record(4639776, "audioset_metadata.tar.gz"),
            Record(6444477, "audioset_strong.tsv", "metadata/train"),
            Record(6026841, "dcase_synth.zip"),
        ),
        {
            "metadata/train/weak.tsv": "audio/train/weak",
            "metadata/train/unlabel_in_domain.tsv": "audio/train/unlabel_in_domain",
            "metadata/train/audioset_strong.tsv": "audio/train/strong_label_real",
            "metadata/validation/validation.tsv": "audio/validation/validation",
            "dcase_synth/metadata/train/*/soundscapes.tsv": "dcase_synth/audio/train",
        },
    ),
    "maestro": DataSet(
        "MAESTRO Real (Martín-Morató, Harju and Mesaros)",
        "As its Zenodo record states.",
        (Record(7244360, "development_a*.zip", "maestro/{stem}"),),
        {"maestro/development_annotation": "maestro/development_audio"},
    ),
    "dcase2024-evaluation": DataSet(
        "The evaluation set of DCASE 2024 Task 4",
        "As its Zenodo record states.",
        (Record(11425124, "*", "audio/eval24"),),
    ),
    "realdesed": DataSet(
        "RealDESED",
        "Each recording is CC0 or CC BY, as metadata.csv says. The annotations are CC BY 4.0.",
        (Record(20056072, "*.zip", "{stem}"),),
        {f"{split}/**/annotations.csv": split for split in ("train", "validation", "test")},
    ),
}
ALIASES = {
    "tut-rare-sound-events-2017": "dcase2017-task2",
    "tut-sound-events-2017": "dcase2017-task3",
    "maestro-real": "maestro",
}
