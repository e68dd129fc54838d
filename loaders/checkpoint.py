"""The tensors of a model folder, by their standard Hugging Face names, across all its weight files."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Self

from .errors import QinferError
from .files import local_weight_files
from .safetensors_file import read_safetensors_header
from .stacked_experts import unstacked
from .stored import FLOATS, MISMATCH, StoredTensor
from .torch_file import read_torch_index

_RENAMES = (
    # torch.compile, FSDP, activation checkpointing and DDP leave their wrappers in the names.
    (r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|^module\.", ""),
    # The text part of a model that also reads images. Some releases of transformers repeat its prefix.
    (r"^language_model\.(model\.)?|(?<=^model\.)(language_model\.)+", ""),
    # A model that was saved without its head.
    (r"^(?=(embed_tokens|embed_tokens_per_layer|layers|norm|per_layer_\w+)\.)", "model."),
)

# Safetensors headers by file name, for files that are not downloaded yet.
Headers = Mapping[str, Sequence[StoredTensor]]


class Checkpoint:
    def __init__(self, folder: Path, tensors: Mapping[str, StoredTensor]) -> None:
        self.folder = folder
        self._tensors = tensors
        self._asked_for: set[str] = set()

    def for_rank(self, rank: int, ranks: int) -> Self:
        """Return a view that prefers the files nearest to this rank. Only converted folders have per-rank files."""
        return self

    @property
    def files(self) -> set[Path]:
        return {tensor.path for tensor in self._tensors.values()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> StoredTensor:
        if not (tensor := self.get(name)):
            raise QinferError(f"Tensor {name} is missing from {self.folder}. {MISMATCH}")
        return tensor

    def get(self, name: str) -> StoredTensor | None:
        self._asked_for.add(name)
        return self._tensors.get(name)

    def never_asked_for(self) -> list[str]:
        return sorted(self._tensors.keys() - self._asked_for)

    def has_only_floats(self) -> bool:
        return bool(self._tensors) and all(tensor.type_name in FLOATS for tensor in self._tensors.values())


def open_checkpoint(folder: Path, headers: Headers = MappingProxyType({}), alternating: bool = False) -> Checkpoint:
    """`alternating` says that the rows of stacked experts' gate and up matrices take turns."""
    tensors: dict[str, StoredTensor] = {}
    files = local_weight_files(folder, headers)
    if files.notice:
        logging.getLogger("qinfer").warning(files.notice)
    for file_name, indexed in files.tensors.items():
        read = read_safetensors_header if file_name.endswith(".safetensors") else read_torch_index
        for stored in headers[file_name] if file_name in headers else read(folder / file_name):
            earlier = tensors.get(name := usual_name(stored.name))
            if earlier and indexed is None:
                raise QinferError(
                    f"Tensor {name} is in both {earlier.path} and {file_name}. Remove the file that is stale."
                )
            if not earlier or stored.name in (indexed or ()):
                tensors[name] = stored
    return Checkpoint(folder, dict(unstacked(tensors, alternating)))


def usual_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
