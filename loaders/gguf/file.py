"""A model in GGUF: the metadata and the tensors of one file, or of all the parts of a split one."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import QinferError, unreadable
from ..settings import Settings
from ..stored import FETCH_AGAIN
from .header import MAGIC, Array, Header, read_header
from .ollama import respelled
from .tensors import FileTensor

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Longer arrays are a tokenizer's, and shorter vectors may stand for a setting.
_LONGEST_SETTING = 4096


@dataclass(frozen=True, slots=True)
class GgufFile:
    path: Path  # of the first part
    settings: Settings  # the metadata, without its long arrays
    arrays: Mapping[str, Array]
    tensors: Mapping[str, FileTensor]
    fetch: Callable[[Path, int, int], bytes]

    def numbers(self, name: str) -> list[float] | None:
        """Return the values of a small tensor that stands for a setting, if there is one."""
        if not (tensor := self.tensors.get(name)):
            return None
        if tensor.rows > 1 or tensor.shape[-1] > _LONGEST_SETTING:
            raise tensor.error(f"has the shape {list(tensor.shape)}, where a short vector is needed")
        data = torch.frombuffer(bytearray(self.fetch(tensor.path, tensor.first_byte, tensor.nbytes)), dtype=torch.uint8)
        return list(tensor.decode(data[None])[0].tolist())


def is_gguf(path: Path) -> bool:
    """True for a file that is named so, or that begins like one. Ollama's files have no extension."""
    if not path.is_file():
        return path.is_symlink() and not path.exists() and path.suffix.lower() == ".gguf"
    return path.suffix.lower() == ".gguf" or _read_bytes(path, 0, len(MAGIC)) == MAGIC


def parts_of(name: str) -> list[str]:
    """Return the names of all the parts of a split file, given that of any one."""
    count = int(split[2]) if (split := _PART.search(name)) else 0
    return [_PART.sub(rf"-{part:05}-of-\2", name) for part in range(1, count + 1)] or [name]


def unsplit(name: str) -> str:
    return _PART.sub("", name)


def gguf_at(folder: Path) -> GgufFile | None:
    """A model in GGUF has the path of its first file where others have their folder."""
    return read_gguf(folder) if folder.is_file() else None


def read_gguf(path: Path) -> GgufFile:
    stamps = []
    for part in map(path.with_name, parts_of(path.name)):
        try:
            status = part.stat()
        except OSError as error:
            raise unreadable(part, error) from None
        stamps.append((part, status.st_size, status.st_mtime_ns))
    return _read_unchanged(tuple(stamps))


# The config, the generation settings and the tokenizer all come from one header, which is long.
@functools.lru_cache(maxsize=1)
def _read_unchanged(stamps: tuple[tuple[Path, int, int], ...]) -> GgufFile:
    return read_parts({path: size for path, size, _ in stamps}, _read_bytes)


def read_parts(sizes: Mapping[Path, int], fetch: Callable[[Path, int, int], bytes]) -> GgufFile:
    """Read the headers of a model's files, which are given in their order. `fetch` takes an offset and a count."""
    tensors: dict[str, FileTensor] = {}
    path, metadata = next(iter(sizes)), dict[str, Any]()
    for index, (part, size) in enumerate(sizes.items()):
        header = read_header(part, size, functools.partial(fetch, part))
        _check_part(part, header, index, len(sizes))
        metadata = metadata or header.metadata
        for tensor in header.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise tensor.error("is stored twice")
    if len(sizes) > 1 and (listed := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise QinferError(f"The parts of {path} hold {len(tensors)} tensors, not {listed!s:.20}. Download them again.")
    metadata, tensors = respelled(metadata, tensors)
    arrays = {key: value for key, value in metadata.items() if isinstance(value, Array)}
    short = {key: array.items() for key, array in arrays.items() if array.length <= _LONGEST_SETTING}
    described = {key: f"a list of {array.length} items" for key, array in arrays.items()}
    return GgufFile(path, Settings(path, metadata | described | short), arrays, tensors, fetch)


def _check_part(path: Path, header: Header, index: int, count: int) -> None:
    settings = Settings(path, {key: value for key, value in header.metadata.items() if type(value) is int})
    own_index, own_count = settings.count("split.no", 0, least=0), settings.count("split.count", 0, least=0) or 1
    if (own_index, own_count) != (index, count):
        raise QinferError(
            f"{path} is part {own_index + 1} of {own_count}, but its name does not say so. Put all the parts in one "
            f"folder, with names such as model-00001-of-{own_count:05}.gguf."
        )


def _read_bytes(path: Path, offset: int, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(count)
    except OSError as error:
        raise unreadable(path, error) from None
    if offset and len(data) < count:
        raise QinferError(f"{path} changed while it was read. {FETCH_AGAIN}")
    return data
