"""Finds an adapter, on disk or on the Hub, and the base model that it names."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import QinferError
from ..files import ADAPTER_CONFIG, user_path
from ..find import find_model
from ..hub import ModelSource, OnlyAdapterError, find_on_hub, hub_errors, local_folder
from ..hub_cache import current_snapshot
from ..model import StoredModel
from ..safetensors_file import read_safetensors_header
from ..stored import StoredTensor
from ..text_files import has_vocabulary, tokenizer_files
from ..torch_file import read_torch_index
from .config import LoraConfig
from .model import AdaptedModel

_WEIGHTS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
_NO_ADAPTER = f"has no {ADAPTER_CONFIG}. Give --lora a folder or Hub model that PEFT's save_pretrained() wrote."
# A base's folder in the Hub's cache, on the machine that trained the adapter.
_IN_A_CACHE = re.compile(r"models--(?P<owner>[\w.-]+?)--(?P<model>[\w.-]+)[/\\]snapshots[/\\](?P<commit>\w{40})[/\\]?$")


@dataclass(frozen=True, kw_only=True)
class AdapterSource(ModelSource):
    """An adapter whose config has been checked. Its other files download on demand."""

    config: LoraConfig

    def download(self) -> bool:
        """Return whether the adapter has a tokenizer of its own, as it does if tokens or a template were added."""
        for name in (*tokenizer_files(self.hub_files), *self.hub_files & {_WEIGHTS}):
            self._download(name)
        self._move_revision(ADAPTER_CONFIG)
        return has_vocabulary(self.folder)

    def applied_to(self, base: StoredModel) -> StoredModel:
        """If the weights are not downloaded yet, only their header is fetched."""
        return AdaptedModel(base, self.config, self._tensors())

    def _tensors(self) -> list[StoredTensor]:
        if (self.folder / _WEIGHTS).exists():
            return read_safetensors_header(self.folder / _WEIGHTS)
        if _WEIGHTS in self.hub_files:
            with hub_errors(self.name):
                return self._read_header(_WEIGHTS)
        return read_torch_index(self.folder / _PICKLE)


def find_adapted_model(model: str, lora: str | None, revision: str | None, cache_dir: str | None) -> ModelSource:
    """Find MODEL and its adapter. If MODEL is itself an adapter, find the base that it names."""
    if base := _unless_adapter(model, revision, cache_dir):
        if lora is None and (ADAPTER_CONFIG in base.hub_files or (base.folder / ADAPTER_CONFIG).exists()):
            # torchtune and Unsloth save the merged weights there, and adding it twice would go unnoticed.
            logging.getLogger("qinfer").warning(
                f"{model} has both a model and an adapter. If the adapter is not merged into that model already, "
                f"add --lora {model}."
            )
        return base if lora is None else replace(base, adapter=_find_adapter(lora, None, cache_dir))
    if lora is not None:
        raise QinferError(f"{model} is an adapter, and a model takes only one. Give its base, or leave out --lora.")
    adapter, way_out = _find_adapter(model, revision, cache_dir), f"To name the base, give BASE --lora {model}."
    if not (name := adapter.config.settings.text("base_model_name_or_path", "")):
        raise QinferError(f'The adapter {model} has no "base_model_name_or_path". {way_out}')
    revision = adapter.config.base_revision
    if (cached := _IN_A_CACHE.search(name)) and not os.path.exists(user_path(name)):  # noqa: PTH110, as it may be unreadable
        name, revision = f"{cached['owner']}/{cached['model']}", cached["commit"]
    try:
        base = _unless_adapter(name, revision, cache_dir)
    except QinferError as error:
        raise QinferError(f"The adapter {model} was made for {name}. {error} {way_out}") from None
    if not base:
        raise QinferError(f"The adapter {model} was made for {name}, which is an adapter too. {way_out}")
    return replace(base, adapter=adapter)


def _unless_adapter(name: str, revision: str | None, cache_dir: str | None) -> ModelSource | None:
    try:
        return find_model(name, revision, cache_dir)
    except OnlyAdapterError:
        return None


def _find_adapter(name: str, revision: str | None, cache_dir: str | None) -> AdapterSource:
    if name.lower().endswith(".gguf"):
        raise QinferError(f"qinfer does not read adapters in GGUF. Give the PEFT folder that {name} was made from.")
    if path := local_folder(name, f"{ADAPTER_CONFIG}, as PEFT saves it"):
        files = ModelSource(name, _adapter_folder(current_snapshot(path, revision) or path))
    else:
        files = find_on_hub(name, revision, cache_dir, [ADAPTER_CONFIG], _NO_ADAPTER, [_has_weights])
    config, present = LoraConfig.read(files.folder), files.hub_files or _names_in(files.folder)
    if _WEIGHTS not in present and _PICKLE in files.hub_files:
        raise QinferError(
            f"{name} has its weights only as a pickle (.bin), which qinfer does not fetch. If you trust it, run "
            f"`hf download {name} --local-dir FOLDER` and give that folder."
        )
    if _WEIGHTS not in present and (files.is_offline or _PICKLE not in present):
        reason = "is not in the cache, and the Hub cannot be reached" if files.is_offline else "is missing"
        raise QinferError(f"{_WEIGHTS} of {name} {reason}. Download or copy the adapter again.")
    return AdapterSource(name, files.folder, files.hub_files, cache_dir, revision, config=config)


def _adapter_folder(folder: Path) -> Path:
    if (folder / ADAPTER_CONFIG).exists():
        return folder
    # A trainer's output has a folder for each saved step, and PEFT's has one for each named adapter.
    if inner := sorted(folder.glob(f"*/{ADAPTER_CONFIG}")):
        raise QinferError(f"{folder} holds no adapter, but folders in it do. Give one, such as {inner[-1].parent}.")
    raise QinferError(f"{folder} {_NO_ADAPTER}")


def _has_weights(snapshot: Path) -> bool:
    return all((snapshot / name).exists() for name in (ADAPTER_CONFIG, _WEIGHTS))


def _names_in(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in folder.iterdir())
