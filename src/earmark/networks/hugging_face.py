"""Audio encoders from Hugging Face, as modules from samples to frame embeddings.

Their feature extractors work in NumPy, so Earmark's front end stands in for them and is exported
with the encoder. Only safetensors are read, and no code from a model's repository is run.
"""

import importlib.util
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from earmark.detection.model import MANIFEST
from earmark.errors import EarmarkError, missing_extra
from earmark.networks.frontend import LogMel, MelSettings

PREFIX = "hf:"  # Only a name that has it is looked up, so a mistyped path stays on the machine.
_PLAIN = MelSettings(window=400, gain=1, first_bin=0, added=0, high_hz=8000)


class Encoder(nn.Module):
    """One that takes samples, as wav2vec 2.0, HuBERT and WavLM do."""

    window = 10

    def __init__(self, model: Any, extractor: Any) -> None:
        super().__init__()
        self.encoder, self.sample_rate = model, extractor.sampling_rate
        self.is_normalised = getattr(extractor, "do_normalize", False)

    def forward(self, samples: Tensor) -> Tensor:
        if self.is_normalised:
            samples = nn.functional.layer_norm(samples, samples.shape[1:], eps=1e-7)
        return self.encoder(samples).last_hidden_state


class Whisper(Encoder):
    """It learnt on 30 s. Keeping only the positions of the first 10 makes it much quicker."""

    def __init__(self, model: Any, extractor: Any) -> None:
        super().__init__(model.get_encoder(), extractor)
        mel = replace(
            _PLAIN,
            framing="centred",
            bands=extractor.feature_size,
            scale="slaney",
            low_hz=0,
            floor=1e-10,
            span=8 * math.log(10),
            mean=-4 * math.log(10),
            deviation=4 * math.log(10),
        )
        self.front_end = LogMel(mel, self.sample_rate)
        frames = self.encoder.config.max_source_positions = 50 * self.window
        positions = self.encoder.embed_positions.weight[:frames].clone()
        self.encoder.embed_positions = nn.Embedding.from_pretrained(positions)

    def forward(self, samples: Tensor) -> Tensor:
        return self.encoder(self.front_end(samples)[:, :-1].transpose(1, 2)).last_hidden_state


class Ast(Encoder):
    """The Audio Spectrogram Transformer. A frame is the mean of the patches of one time."""

    def __init__(self, model: Any, extractor: Any) -> None:
        super().__init__(model, extractor)
        mel = replace(
            _PLAIN,
            fft=512,
            taper="symmetric hann",
            framing="kaldi",
            preemphasis=0.97,
            bands=extractor.num_mel_bins,
            scale="kaldi",
            low_hz=20,
            floor=2**-23,
            mean=extractor.mean if self.is_normalised else 0,
            deviation=2 * extractor.std if self.is_normalised else 1,
        )
        self.front_end = LogMel(mel, self.sample_rate)
        config = model.config
        self.length, self.padding = config.max_length, -mel.mean / mel.deviation
        self.times = (config.max_length - config.patch_size) // config.time_stride + 1
        self.window = (self.times - 1) * config.time_stride / 100

    def forward(self, samples: Tensor) -> Tensor:
        mel = self.front_end(samples)
        mel = nn.functional.pad(mel, (0, 0, 0, self.length - mel.shape[1]), value=self.padding)
        patches = self.encoder(mel).last_hidden_state[:, 2:]
        return patches.unflatten(1, (-1, self.times)).mean(dim=1)


_KINDS = {
    "Wav2Vec2FeatureExtractor": Encoder,
    "WhisperFeatureExtractor": Whisper,
    "ASTFeatureExtractor": Ast,
}


def is_encoder(name: str) -> bool:
    is_theirs = Path(name, "config.json").is_file() and not Path(name, MANIFEST).exists()
    return is_theirs or name.startswith(PREFIX)


def load_encoder(name: str) -> nn.Module:
    """Load an encoder from its folder, or from the hub by a name such as hf:openai/whisper-tiny."""
    if not importlib.util.find_spec("transformers"):
        raise missing_extra("An encoder from Hugging Face", "huggingface")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    source = name.removeprefix(PREFIX)
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            source, trust_remote_code=False
        )
        if not (kind := _KINDS.get(type(extractor).__name__)):
            raise ValueError(
                "Earmark knows the input of Whisper, AST and wav2vec 2.0 with its relatives. "
                "Wrap any other encoder in a module of your own"
            )
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # These two draw from NumPy's global state or skip layers, so a seed would not fix a run.
        config.update({"apply_spec_augment": False, "layerdrop": 0.0})
        model = transformers.AutoModel.from_pretrained(
            source,
            config=config,
            trust_remote_code=False,
            use_safetensors=True,
            attn_implementation="eager",  # A configuration could name a kernel to download.
            dtype=torch.float32,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise EarmarkError(f"{name} cannot be loaded: {error!s:.500}") from None
    return kind(model, extractor)
