"""Finds the weight files in a folder or Hub repository, and explains why if there are none."""

import fnmatch
import os
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from .errors import QinferError
from .settings import Settings

_LOOK_FOR = "Use the model's ordinary Hugging Face checkpoint, or a GGUF, GPTQ, AWQ, bitsandbytes or FP8 one."
_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
_INDEX = ".index.json"
# Left by trainers and other tools beside the weights.
_NOT_WEIGHTS = (".*", "*/*", "adapter_model*", "consolidated*", "optimizer*")
# Unsupported formats: a file pattern that identifies each, and the error message.
_OTHER_FORMATS = {
    "measurement.json": "holds no model, only what EXL2 keeps on its main branch. qinfer does not read EXL2. "
    + _LOOK_FOR,
    "params.json": f"is in Meta's or Mistral's own format. {_LOOK_FOR}",
    "*.onnx": f"is in the ONNX format. {_LOOK_FOR}",
}


class NoWeightsError(QinferError):
    """The model has no weight files. `qinfer plan` can still work from its config."""


def holds_only_adapter(present: Collection[str]) -> bool:
    """Some trainers put the base's config.json beside an adapter, so only weights show that a model is there."""
    return ADAPTER_CONFIG in present and not any(_loose(present, each) for each in ("*.safetensors", "*model*.bin"))


def user_path(given: str | os.PathLike[str]) -> Path:
    """Return the path with ~ expanded. An unknown ~user is left as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


@dataclass(frozen=True, slots=True)
class WeightFiles:
    # By file name, the tensors that an index assigns to each file, if one does.
    tensors: dict[str, set[str] | None]
    # For the user, if another copy of the weights is passed over.
    notice: str | None = None


def local_weight_files(folder: Path, promised: Collection[str] = ()) -> WeightFiles:
    """Pick the weight files in a folder. `promised` are those that are still to be downloaded."""
    paths = (*folder.iterdir(), *folder.glob("*/*.safetensors"), *folder.glob("*/*.bin"))
    present = {*promised, *(str(path.relative_to(folder)) for path in paths)}
    # In the Hub's cache, a file's age tells only when it was downloaded.
    return weight_files(str(folder), present, folder.joinpath, is_local=folder.parent.name != "snapshots")


def weight_files(model: str, present: Collection[str], fetch: Callable[[str], Path], is_local: bool) -> WeightFiles:
    """Pick the weight files by transformers' rules, and else by their extension, as quantizers use names of their own.

    One rule differs: an index whose shards are all present wins over an older single file.
    """
    if fnmatch.filter(present, "rank-*-part-*.safetensors"):
        raise QinferError(
            f"{model} has the files of `qinfer convert`, but its qinfer-manifest.json is missing. Copy or download "
            "that file again, or convert the model again."
        )
    if "config.json" in present and (named := _named_by(Settings.read(fetch("config.json")))):
        return WeightFiles(_indexed(fetch(named)) if named.endswith(_INDEX) else {named: None})

    safetensors, pickles = (_loose(present, pattern) for pattern in ("*.safetensors", "*model*.bin"))
    if usual := _usual_files(model, _SINGLE_FILES[0], present, fetch, is_local):
        return usual
    if usual := _usual_files(model, _SINGLE_FILES[1], present, fetch, is_local):
        # Pickles are never downloaded, and a clone may have only Git LFS pointers to them.
        are_readable = is_local and all(zipfile.is_zipfile(fetch(name)) for name in usual.tensors)
        if are_readable or not (safetensors := fnmatch.filter(safetensors, "*model*")):
            return usual
    if names := safetensors or pickles:
        return WeightFiles(dict.fromkeys(names))
    for index in (single + _INDEX for single in _SINGLE_FILES):
        if index in present and (indexed := _indexed(fetch(index))):
            return WeightFiles(indexed)  # so that the error names a missing shard
    raise NoWeightsError(
        *no_model(model, present, "has no weights. It needs .safetensors or pytorch_model.bin files.").args
    )


def no_model(model: str, present: Collection[str], otherwise: str) -> QinferError:
    reasons = (reason for pattern, reason in _OTHER_FORMATS.items() if fnmatch.filter(present, pattern))
    return QinferError(f"{model} {next(reasons, otherwise)}")


def _named_by(config: Settings) -> str | None:
    if "transformers_weights" not in config:
        return None
    name = config.text("transformers_weights")
    if not (_is_inside(name) and name.removesuffix(_INDEX).endswith(".safetensors")):
        config.refuse("transformers_weights", "a safetensors file or index in the model's folder")
    return name


def _usual_files(
    model: str, single: str, present: Collection[str], fetch: Callable[[str], Path], is_local: bool
) -> WeightFiles | None:
    """Return the single file of this name, or the shards of its index, or None if there are neither."""
    index = single + _INDEX
    if single not in present:
        shards = _indexed(fetch(index)) if index in present else {}
        # Quantizers and trainers copy the index of the model that they started from.
        return None if shards.keys().isdisjoint(present) else WeightFiles(shards)
    path = fetch(index) if index in present else None
    try:
        shards = _indexed(path) if path else {}
    except QinferError:
        shards = {}  # transformers would not read the index at all
    if not shards or not shards.keys() <= set(present):
        return WeightFiles({single: None})
    if single in shards:
        return WeightFiles(shards)
    # Saving again in shards leaves the old single file in place.
    both = f"{model} has both {single} and a set of shards."
    if is_local and _modified_at(fetch(single)) > max(_modified_at(fetch(name)) for name in (index, *shards)):
        return WeightFiles({single: None}, f"{both} The single file is newer, so it is used.")
    return WeightFiles(shards, f"{both} The shards are used. To use the single file, remove {index}.")


def _modified_at(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def _loose(present: Collection[str], pattern: str) -> list[str]:
    return sorted(set(fnmatch.filter(present, pattern)).difference(*(fnmatch.filter(present, x) for x in _NOT_WEIGHTS)))


def _indexed(path: Path) -> dict[str, set[str] | None]:
    index = Settings.read(path)
    files: dict[str, set[str]] = {}
    for tensor, name in index.section("weight_map").items():
        if not (isinstance(name, str) and _is_inside(name)):
            index.refuse("weight_map", "a map from tensors to files in the model's folder")
        files.setdefault(os.path.normpath(name), set()).add(tensor)
    return dict(sorted(files.items()))


def _is_inside(name: str) -> bool:
    return not (Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name)
