"""The manifest of a converted folder: format version, quantization, shards and checksums."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import xxhash

from qkernels import GRID_KINDS, WHOLE_ROW, Groups, QuantizedKind

from ..errors import QinferError
from ..formats import Native, Scheme
from ..settings import Settings
from ..shard import LayerShard, Shard
from .checked_file import RESTORE, CheckedFile

MANIFEST = "qinfer-manifest.json"
# Every version up to this one must stay readable.
FORMAT_VERSION = 3
# The kinds that each earlier version can hold. A folder gets the lowest version that will do, for older releases' sake.
_EARLIER_KINDS = {1: {"fp8", "nf4", "int4", "int8"}}
_EARLIER_KINDS[2] = {*_EARLIER_KINDS[1], *GRID_KINDS.values(), "int2", "int3", "int5", "int6", "int7"}


@dataclass(frozen=True, slots=True)
class Manifest:
    format: Native
    shards: tuple[Shard, ...]  # one per rank
    files: tuple[CheckedFile, ...]

    @property
    def _lowest_version(self) -> int:
        kinds = {scheme.kind for scheme in self.format.schemes.values()}
        axes_vary = len({frozenset(layer) for layer in self.shards[0].own_layers.values()}) > 1
        return min(
            [FORMAT_VERSION, *(each for each, held in _EARLIER_KINDS.items() if kinds <= held and not axes_vary)]
        )

    def write(self, folder: Path) -> None:
        modules = defaultdict(list)
        for module, scheme in self.format.schemes.items():
            modules[scheme].append(module)
        content = {
            "format_version": self._lowest_version,
            "quantization": self.format.quantization,
            "files": {file.path.name: _entry(file) for file in self.files},
            "cuts": list(map(_cuts, self.shards)),
            "schemes": [
                {"kind": s.kind, "group_size": None if s.groups == Groups() else s.groups.size, "modules": names}
                for s, names in modules.items()
            ],
        }
        (folder / MANIFEST).write_text(json.dumps(content | {"xxh128": _checksum(content)}, indent=1) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """Read a folder's manifest, or return None if `convert` did not write the folder."""
    path = folder / MANIFEST
    if not (path.exists() or path.is_symlink()):
        return None
    settings = Settings.read(path)
    if (version := settings.count("format_version")) > FORMAT_VERSION:
        raise QinferError(
            f"{path} has format version {version}, and this qinfer reads versions up to {FORMAT_VERSION}. "
            "Upgrade qinfer, or convert the model again with this one."
        )
    content = dict(settings.values)
    try:
        if content.pop("xxh128") != _checksum(content):
            raise ValueError
        schemes = {module: _scheme(each) for each in content["schemes"] for module in each["modules"]}
        shards = tuple(map(_shard, content["cuts"]))
        files = tuple(_file(folder, name, entry) for name, entry in content["files"].items())
        if {file.rank for file in files} - {None} != set(range(max(len(shards), 1))):
            raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError):
        raise QinferError(f"{path} is damaged, or was edited. {RESTORE}") from None
    return Manifest(Native(settings.text("quantization"), schemes), shards, files)


def span_text(span: range) -> str:
    return f"{span.start}:{span.stop}"


def parse_span(text: str) -> range:
    start, stop = text.split(":")
    return range(int(start), int(stop))


def _checksum(content: dict[str, Any]) -> str:
    """Hash the JSON values, not the file, so that indentation and line endings do not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _scheme(entry: dict[str, Any]) -> Scheme:
    size = int(entry["group_size"] or WHOLE_ROW)
    if entry["kind"] not in get_args(QuantizedKind) or size < 1:
        raise ValueError
    return Scheme(entry["kind"], Groups(size))


def _cuts(shard: Shard) -> dict[str, Any]:
    """Serialize a shard. A layer that lacks an axis has null for it."""
    layers = list(shard.own_layers.values())
    axes = dict.fromkeys(axis for layer in layers for axis in layer)
    by_axis = {axis: [span_text(layer[axis]) if axis in layer else None for layer in layers] for axis in axes}
    return {"vocabulary": span_text(shard.vocabulary)} | by_axis


def _shard(entry: dict[str, Any]) -> Shard:
    axes = [axis for axis in entry if axis != "vocabulary"]
    layers = (
        LayerShard({axis: parse_span(span) for axis, span in zip(axes, spans, strict=True) if span is not None})
        for spans in zip(*(entry[axis] for axis in axes), strict=True)
    )
    return Shard(parse_span(entry["vocabulary"]), tuple(layers))


def _entry(file: CheckedFile) -> dict[str, Any]:
    of_weights = {} if file.rank is None else {"rank": file.rank, "header_xxh128": file.header_checksum}
    return {"bytes": file.nbytes, "xxh128": file.checksum} | of_weights


def _file(folder: Path, name: str, entry: dict[str, Any]) -> CheckedFile:
    if Path(name).name != name:
        raise ValueError
    return CheckedFile(
        folder / name, int(entry["bytes"]), entry["xxh128"], entry.get("rank"), entry.get("header_xxh128")
    )
