"""StoredModel, which maps each parameter that the config declares to its tensors in the checkpoint."""

import copy
import logging
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from .blocks import LinearSpec, NormName, Part, VectorSpec
from .checkpoint import Checkpoint, Headers, open_checkpoint
from .converted import ConvertedCheckpoint, Manifest, read_manifest
from .errors import QinferError
from .families.family import PredictionNames
from .formats import Format, Module, PlainMatrix, StoredMatrix
from .formats.rotated import FACTOR_DTYPE, HeldFactors, MissingFactors, part_of, rotated_width
from .gguf.views import open_gguf
from .lora.update import Update
from .spec import ModelSpec
from .stored import FLOATS, MISMATCH, TYPE_NAMES, StoredTensor

_log = logging.getLogger("qinfer")

# The main tensor of a linear module, in any format.
_MAIN_TENSORS = ("weight", "qweight", "weight_packed", "q_weight", "weight_blocks", "codes")
# Gemma 4's embeddings for each layer: their table, the projection of the usual embedding, and that one's norm.
_LAYER_TABLE, _LAYER_PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"
_LAYER_NORM = "model.per_layer_projection_norm.weight"
# What a layer may hold besides its parameters: RoPE's frequencies, and the scales of other engines' caches.
_HARMLESS = re.compile(r"\.(inv_freq|(q|k|v|kv|prob)_(scale|zero_point)|\w+_quantizer\.\w+)$")


@dataclass(frozen=True, slots=True)
class StoredPart:
    """A part's rows in its stored matrix: all of them, unless the matrix is fused."""

    matrix: StoredMatrix
    rows: range
    # The module that has its bias, and its rows there. They are the same, unless a fused module was taken apart.
    module: Module
    module_rows: range


class StoredModel:
    """A model on disk. Opening it reads the headers and, with `reads_values`, a few values to check the config."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, manifest: Manifest | None, reads_values: bool) -> None:
        self.folder = checkpoint.folder
        self.tokenizer_folder = self.folder
        # The shards of a converted folder.
        self.shards = manifest.shards if manifest else ()
        self._checkpoint = checkpoint
        # A draft model or this one's prediction head, and the names of its modules if it is itself such a head.
        self.draft: StoredModel | None = None
        self.predicts: PredictionNames | None = None
        self._unquantized = self._checkpoint.has_only_floats()
        # Merging an adapter, or decoding a model, often leaves the old label in place.
        if spec.format and self._unquantized:
            _log.warning(f"The checkpoint is labelled {spec.format.names[0]}, but its weights are not quantized.")
            spec = replace(spec, format=None)
        self.spec = spec
        # A converted folder may have a quantized head and no quantized layer.
        stored_as = manifest.format if manifest else spec.format
        self._format = stored_as.corrected(self._samples(stored_as)) if stored_as and reads_values else stored_as
        self._replaced: Mapping[str, StoredMatrix] = {}
        self.held_factors: Mapping[str, StoredTensor] = {}
        # Each rank asks for each part, and a model with experts has thousands.
        self._matrices: dict[str, StoredMatrix] = {}

        family, has_head = spec.family, self._holds(spec.family.head)
        only_head = spec.tied_head and has_head and not self._holds(family.embedding)
        self.embedding = self._table(family.head if only_head else family.embedding)
        self.head = self._table(family.head) if has_head or not spec.tied_head else None
        if spec.tied_head and self.head:
            if only_head or not reads_values or _are_equal(self.embedding, self.head):
                self.head = None
            else:
                _log.warning("The config ties the head to the embedding, but another is stored. That one is used.")
        # These two make each layer's own embedding.
        width = spec.embedded_width - spec.hidden_size
        self.layer_table = self._matrix(Module(_LAYER_TABLE, (spec.vocab_size,), width)) if width else None
        self.layer_projection = self._matrix(Module(_LAYER_PROJECTION, (width,), spec.hidden_size)) if width else None

    @classmethod
    def open(cls, spec: ModelSpec, folder: Path, headers: Headers | None = None) -> Self:
        """Open the model in a folder. If `headers` is given, even empty, no tensor values are read."""
        if spec.gguf:
            return cls(spec, open_gguf(spec, folder, headers is None), None, reads_values=headers is None)
        manifest, remote = read_manifest(folder), headers or {}
        if manifest:
            return cls(spec, ConvertedCheckpoint(folder, manifest, remote), manifest, reads_values=headers is None)
        checkpoint = open_checkpoint(folder, remote, spec.family.alternates_gate_and_up)
        return cls(spec, checkpoint, manifest, reads_values=headers is None)

    @property
    def dtype(self) -> torch.dtype:
        """The config's dtype, or else the final norm's. float64 becomes float32."""
        dtype = self.spec.dtype or self.final_norm().dtype
        return torch.float32 if dtype == torch.float64 else dtype

    @property
    def files(self) -> set[Path]:
        """The files that determine the model's outputs: the config and the checkpoint's files."""
        return {self.folder if self.spec.gguf else self.folder / "config.json", *self._checkpoint.files}

    @property
    def lookup_tables(self) -> list[str]:
        """The parameters of which a token needs only its own row."""
        return ["embedding"] * bool(self.head) + ["layer_table"] * bool(self.layer_table)

    @property
    def has_adapter_beside(self) -> bool:
        """True if some quantized matrix has an adapter, which cannot be merged into it."""
        return False

    def for_rank(self, rank: int, ranks: int) -> Self:
        """Return a view of the model that prefers the files nearest to this rank."""
        if (checkpoint := self._checkpoint.for_rank(rank, ranks)) is self._checkpoint:
            return self
        own = copy.copy(self)
        own._checkpoint, own._matrices = checkpoint, {}
        own.embedding = own._matrix(self.embedding.module)
        others = self.head, self.layer_table, self.layer_projection
        own.head, own.layer_table, own.layer_projection = (each and own._matrix(each.module) for each in others)
        return own

    def with_matrices(self, matrices: Mapping[str, StoredMatrix], stored_as: Format) -> Self:
        """Return a copy in which these matrices replace the modules of the same names."""
        other = copy.copy(self)
        other._replaced, other.spec = matrices, replace(self.spec, format=stored_as)
        return other

    def with_factors(self, factors: Mapping[str, torch.Tensor]) -> Self:
        """Return a copy that has these values, by name, for the tensors of `factors` and `table_factors`."""
        other = copy.copy(self)
        other.held_factors = {name: HeldFactors.of(name, self.folder, values) for name, values in factors.items()}
        return other

    def prediction_head(self) -> "StoredModel":
        """Return the checkpoint's head for multi-token prediction, as a model of one layer that shares the tables."""
        spec, head = self.spec, copy.copy(self)
        if names := spec.family.prediction_head:
            names = PredictionNames(*(name.format(len(spec.layers)) for name in names))
        layers = [layer for layer in spec.layers if layer.mixer.pool is None]
        if not (names and layers and self._holds(names.projection)):
            raise QinferError(
                f"{self.folder} has no prediction head. Qwen3.5, Qwen3-Next, GLM and DeepSeek-V3 are released with "
                "one, but conversions often drop it. Use --draft lookup, or a draft model."
            )
        spec.config.one_of("mtp_use_dedicated_embeddings", (False,), False)
        head.spec, head.predicts, head.draft = replace(spec, layers=(layers[-1],)), names, None
        return head

    def prediction_input(self) -> tuple[StoredTensor, StoredTensor, StoredMatrix]:
        """Return a prediction head's norms of the embedding and of the state, and the projection of the two."""
        assert self.predicts
        names, width = self.predicts, self.spec.hidden_size
        first, second = (self._vector(f"{name}.weight", width) for name in (names.embedding_norm, names.state_norm))
        return first, second, self._matrix(Module(names.projection, (width,), 2 * width))

    def part(self, layer: int, part: Part, expert: int | None) -> StoredPart:
        module, rows = self._module(layer, part, expert)
        if self._holds_apart(module.name, part):
            return StoredPart(self._matrix(part_of(module, part, rows)), range(len(rows)), module, rows)
        return StoredPart(self._matrix(module), rows, module, rows)

    def rank_beside(self, layer: int, linear: LinearSpec) -> int:
        """Return the rank of the adapter that runs beside a linear layer, which is one for all experts, or else 0."""
        return 0

    def updates_beside(self, layer: int, linear: LinearSpec, expert: int | None) -> list[Update | None]:
        """Return what that adapter does to each part."""
        return [None] * len(linear.parts)

    def factors(self, layer: int, linear: LinearSpec) -> StoredTensor:
        """Return the input factors of a rotated linear layer: one run for each expert, if their inputs differ."""
        experts = self.spec.layers[layer].experts
        runs = experts.count if experts and linear.has_input_per_expert else 1
        name = f"{self._prefix(layer)}{linear.name}"
        return self._factors_of(name, runs * rotated_width(linear.columns.size))

    def table_factors(self, table: StoredMatrix) -> StoredTensor:
        return self._factors_of(table.module.name, rotated_width(table.module.columns))

    def norm(self, layer: int, norm: NormName) -> StoredTensor:
        family, length = self.spec.family, self.spec.layers[layer].norms[norm]
        return self._vector(f"{self._prefix(layer)}{family.norms[norm]}.weight", length)

    def final_norm(self) -> StoredTensor:
        return self._vector(f"{(self.predicts or self.spec.family).final_norm}.weight", self.spec.hidden_size)

    def layer_input_norm(self) -> StoredTensor:
        return self._vector(_LAYER_NORM, self.spec.layer_input_width)

    def vector(self, layer: int, vector: VectorSpec) -> StoredTensor:
        return self._vector(self._prefix(layer) + self.spec.family.vectors[vector.name], *vector.shape)

    def bias(self, module: Module) -> StoredTensor:
        return self._vector(f"{module.name}.bias", module.rows)

    def has_bias(self, module: Module) -> bool:
        return f"{module.name}.bias" in self._checkpoint

    def check_layers(self) -> None:
        """Check that every layer's parameters exist, and that the checkpoint has no others."""
        family, modules = self.spec.family, set()
        for index, layer in enumerate(self.spec.layers):
            for owner in layer.owners:
                for part in (part for linear in layer.linears_of(owner) for part in linear.part_names):
                    stored = self.part(index, part, owner)
                    modules |= {stored.module.name, stored.matrix.module.name}
            for norm in layer.norms:
                self.norm(index, norm)
            for vector in layer.vectors:
                self.vector(index, vector)
            modules |= {family.layer.format(index) + name for name in family.idle_modules}
        prefix = family.layer.partition("{")[0]
        names = [name for name in self._checkpoint.never_asked_for() if name.startswith(prefix)]
        if not family.allows_unused_tensors:
            self._refuse_unknown(names, modules)
        elif unused := [name for name in names if name.rpartition(".")[2] in _MAIN_TENSORS]:
            _log.warning(f"The config has no use for {len(unused)} stored weight(s), such as {unused[0]}.")

    def _refuse_unknown(self, names: Iterable[str], modules: Container[str]) -> None:
        """Layers after the last are left alone: they predict further tokens, or the user has cut them off."""
        layers = tuple(map(self.spec.family.layer.format, range(len(self.spec.layers))))
        for name in names:
            owners = (name[:at] for at, character in enumerate(name) if character == ".")
            is_known = any(owner in modules for owner in owners) or name.endswith(".input_factors")
            if name.startswith(layers) and not (is_known or _HARMLESS.search(name)):
                raise self._checkpoint[name].error("has no place in the model that the config describes", MISMATCH)

    def _prefix(self, layer: int) -> str:
        return (self.predicts or self.spec.family).layer.format(layer)

    def _vector(self, name: str, *shape: int) -> StoredTensor:
        return self._checkpoint[name].expect(FLOATS, shape)

    def _factors_of(self, owner: str, length: int) -> StoredTensor:
        name = f"{owner}.input_factors"
        if name in self._checkpoint:
            return self._vector(name, length)
        return self.held_factors.get(name) or MissingFactors(name, self.folder, TYPE_NAMES[FACTOR_DTYPE], (length,), 0)

    def _table(self, name: str) -> StoredMatrix:
        return self._matrix(Module(name, (self.spec.vocab_size,), self.spec.hidden_size))

    def _module(self, layer: int, part: Part, expert: int | None) -> tuple[Module, range]:
        family, shapes = self.spec.family, self.spec.layers[layer].shapes
        prefix, modules = self._prefix(layer), family.modules(of_an_expert=expert is not None)
        candidates = {prefix + name.format(expert): parts for name, parts in modules if part in parts}
        name = self._first_held(candidates, part)
        heights = tuple(shapes[each][0] for each in candidates[name])
        first_row, (height, columns) = sum(heights[: candidates[name].index(part)]), shapes[part]
        return Module(name, heights, columns), range(first_row, first_row + height)

    def _first_held(self, modules: Iterable[str], part: Part) -> str:
        """Return the first of these modules that is stored, or else the first, for the error to name."""
        names = list(modules)
        return next((name for name in names if self._holds(name) or self._holds_apart(name, part)), names[0])

    def _holds_apart(self, module: str, part: Part) -> bool:
        return f"{module}.{part}.codes" in self._checkpoint

    def _holds(self, module: str) -> bool:
        return any(f"{module}.{suffix}" in self._checkpoint for suffix in _MAIN_TENSORS)

    def _matrix(self, module: Module) -> StoredMatrix:
        if module.name in self._replaced:
            return self._replaced[module.name]
        if module.name not in self._matrices:
            self._matrices[module.name] = self._open(module)
        return self._matrices[module.name]

    def _open(self, module: Module) -> StoredMatrix:
        return (self._format and self._format.matrix(self._checkpoint, module)) or self._plain(module)

    def _plain(self, module: Module) -> PlainMatrix:
        folder = self._checkpoint.folder
        if f"{module.name}.q_weight" in self._checkpoint:
            raise QinferError(
                f"{folder} is quantized as EXL2, which qinfer does not read. Use the model's 16-bit checkpoint with "
                "--quant, or a GPTQ or AWQ one."
            )
        for suffix in ("qweight", "weight_packed", "weight.absmax", "SCB", "weight_scale", "weight_scale_inv"):
            if not (self._format or self._unquantized) and f"{module.name}.{suffix}" in self._checkpoint:
                raise QinferError(
                    f"{folder} has the quantized tensor {module.name}.{suffix}, but no settings that say how to read "
                    'it. Restore "quantization_config" in config.json, or quantize_config.json.'
                )
        return PlainMatrix.open(self._checkpoint, module)

    def _samples(self, stored_as: Format) -> Iterator[StoredMatrix]:
        last = len(self.spec.layers) - 1
        modules = (
            self._module(layer, linear.part_names[0], 0 if linear.per_expert else None)[0]
            for layer in {0, last // 2, last}
            for linear in self.spec.layers[layer].linears
            if linear.quantizable
        )
        return (matrix for module in modules if (matrix := stored_as.matrix(self._checkpoint, module)))


def _are_equal(first: StoredMatrix, second: StoredMatrix) -> bool:
    if not (isinstance(first, PlainMatrix) and isinstance(second, PlainMatrix)):
        return False
    return all(
        torch.equal(first.values.read_rows(band).float(), second.values.read_rows(band).float())
        for band in first.bands(range(first.layout.rows))
    )
