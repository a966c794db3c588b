"""Reading other people's checkpoints into our networks, without running anything in them."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from earmark.errors import EarmarkError

type Rules = Sequence[tuple[str, str]]

# Our names to theirs: every rule is applied in turn. A result with {a,b} names several tensors.
_ATST: Rules = (
    (r"^patches", "patch_embed.patch_embed"),
    (r"^positions", "pos_embed"),
    (r"^norm", "norm_frame"),
    (r"attention\.qkv", "attn.qkv"),
    (r"attention\.out", "attn.proj"),
    (r"\.up\.", ".mlp.fc1."),
    (r"\.down\.", ".mlp.fc2."),
)
_BEATS: Rules = (
    (r"^patches", "patch_embedding"),
    (r"^norm", "encoder.layer_norm"),
    (r"^patch_norm", "layer_norm"),
    (r"^widen", "post_extract_proj"),
    (r"^positions\.weight", "encoder.pos_conv.0.weight_{g,v}"),
    (r"^positions", "encoder.pos_conv.0"),
    (r"^bias", "encoder.layers.0.self_attn.relative_attention_bias"),
    (r"^blocks", "encoder.layers"),
    (r"attention\.qkv", "self_attn.{q,k,v}_proj"),
    (r"attention\.out", "self_attn.out_proj"),
    (r"attention\.gates", "self_attn.grep_linear"),
    (r"attention\.gate_scale", "self_attn.grep_a"),
    (r"\.norm1", ".self_attn_layer_norm"),
    (r"\.norm2", ".final_layer_norm"),
    (r"\.up\.", ".fc1."),
    (r"\.down\.", ".fc2."),
)
_MOBILENET: Rules = (
    (r"\.fc", ".conc_se_layers.0.fc"),
    (r"^narrow", "seq_model.0"),
    (r"^norm\.weight", "seq_model.1.norm.gamma"),
    (r"^blocks", "seq_model.1.layers"),
    (r"norm1\.weight", "0.norm.gamma"),
    (r"norm2\.weight", "1.net.0.gamma"),
    (r"attention\.out", "0.to_out.0"),
    (r"attention\.", "0.to_"),
    (r"\.up\.", ".1.net.1."),
    (r"\.down\.", ".1.net.4."),
)
_CRNN: Rules = (
    (r"^blocks\.(\d)\.conv", r"cnn.cnn.conv\1"),
    (r"^blocks\.(\d)\.norm", r"cnn.cnn.batchnorm\1"),
    (r"^blocks\.(\d)\.gate", r"cnn.cnn.glu\1.linear"),
    (r"^fuse", "cat_tf"),
    (r"^gru", "rnn.rnn"),
    (r"^head", "dense"),
    (r"^attention", "dense_softmax"),
)
_HEAD: Rules = ((r"^head", "strong_head"),)
RULES = {
    "atst": (*_ATST, *_HEAD),
    "beats": (*_BEATS, *_HEAD),
    "mobilenet": (*_MOBILENET, *_HEAD),
    "crnn": _CRNN,
}

# The same tensors go by these names too, depending on who saved them.
_ALIASES: Rules = (
    (r"^((net|model|fmn|frame_mn|atst|beats)\.)+", ""),
    (r"parametrizations\.weight\.original0", "weight_g"),
    (r"parametrizations\.weight\.original1", "weight_v"),
)
# Clip-level heads, constants, and copies of a shared tensor.
_UNUSED = re.compile(
    r"weak_head\.|mask_embed|atst_mel\.|mel\.|.*(num_batches_tracked|pos_encoding\.freqs)"
    r"|encoder\.layers\.[1-9]\d*\.self_attn\.relative_attention_bias"
)


class _InertArray:
    """Stands in for NumPy's objects, whose state a mapping cannot take."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _Inert:
    """Stands in for every other class and function that PyTorch does not know to be safe."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_tensors(path: Path, entry: str = "model") -> dict[str, Tensor]:
    """The tensors in a file, or in its `entry` if it has one, by their names in the file."""
    if not path.is_file():
        raise EarmarkError(f"There is no file {path}.")
    try:
        stand_ins: list[Any] = []
        if zipfile.is_zipfile(path):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            stand_ins = [(_InertArray if n.startswith("numpy") else _Inert, n) for n in names]
        with torch.serialization.safe_globals(stand_ins):
            data = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # Damaged and hostile pickles fail in every way. PyTorch's advice is unsafe.
        raise EarmarkError(
            f"{path} is not a PyTorch checkpoint that can be read safely. If it is an archive, "
            "unpack it. If it is cut off, download it again."
        ) from None
    data = data.get(entry, data) if isinstance(data, dict) else None
    items = data.items() if isinstance(data, dict) else ()
    return {str(name): value for name, value in items if isinstance(value, Tensor)}


def _rewritten(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def has_head(tensors: dict[str, Tensor]) -> bool:
    return any("strong_head" in name for name in tensors)


def fill(own: dict[str, Tensor], tensors: dict[str, Tensor], architecture: str, path: Path) -> None:
    """Copy a checkpoint into our tensors, or name each that is missing, surplus or wrong."""
    spare = {_rewritten(name, _ALIASES): name for name in tensors}
    faults: dict[str, list[str]] = {"Missing": [], "Of another shape": [], "Not finite": []}
    for name, target in own.items():
        if name.endswith("num_batches_tracked"):
            continue
        before, choices, after = re.findall(
            r"([^{]*)\{?([^}]*)\}?(.*)", _rewritten(name, RULES[architecture])
        )[0]
        wanted = [before + choice + after for choice in choices.split(",")]
        faults["Missing"] += [key for key in wanted if key not in spare]
        found = [spare.pop(key) for key in wanted if key in spare]
        if len(found) < len(wanted):
            continue
        value = _combined([tensors[key].float() for key in found], choices)
        if value is None or value.squeeze().shape != target.squeeze().shape:
            faults["Of another shape"] += [f"{key} {list(tensors[key].shape)}" for key in found]
        elif not value.isfinite().all():
            faults["Not finite"] += found
        else:
            target.copy_(value.reshape(target.shape))
    faults["Surplus"] = [original for key, original in spare.items() if not _UNUSED.match(key)]
    if listed := [f"{kind}: {', '.join(names)}." for kind, names in faults.items() if names]:
        raise EarmarkError(f"{path} is not a checkpoint of this model. {' '.join(listed)}")


def _combined(parts: list[Tensor], choices: str) -> Tensor | None:
    try:
        if choices == "g,v":  # Weight normalisation.
            return parts[0] * parts[1] / parts[1].norm(dim=(0, 1), keepdim=True)
        return torch.cat(parts)
    except RuntimeError, IndexError:
        return None
