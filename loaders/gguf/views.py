"""Presents a GGUF file's tensors under the names and in the orders of the model's Hugging Face checkpoint."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..blocks import AttentionSpec, DeltaSpec, LatentAttentionSpec, LayerSpec, Part, VectorSpec
from ..checkpoint import Checkpoint
from ..errors import QinferError
from ..families.family import PredictionNames
from ..spec import ModelSpec
from ..stored import StoredTensor
from . import names
from .architectures import ARCHITECTURES
from .tensors import ExpansionView, FileTensor, MatrixView, Rows, VectorView

_MISMATCH = "The file is damaged, or does not go with the settings that were overridden."
_LAYER = re.compile(r"blk\.(\d+)\.")
# The scales of other engines' activations and caches, and RoPE's frequencies.
_HARMLESS = (".input_scale", ".k_scale", ".v_scale", ".attn_rot_embd.weight")


def open_gguf(spec: ModelSpec, path: Path, reads_values: bool) -> Checkpoint:
    assert spec.gguf
    views = _Views(spec, path, spec.gguf.tensors, reads_values)
    views.add_tables()
    for index, layer in enumerate(spec.layers):
        views.add_layer(index, layer, spec.family.layer.format(index))
    views.refuse_unused()
    try:
        views.add_prediction_head()
    except QinferError as error:
        if reads_values:
            logging.getLogger("qinfer").warning(f"The prediction head is left out. {error}")
    return Checkpoint(path, views.by_name)


class _Views:
    def __init__(self, spec: ModelSpec, path: Path, tensors: Mapping[str, FileTensor], reads_values: bool) -> None:
        assert spec.gguf
        self._spec, self._path, self._tensors, self._reads_values = spec, path, tensors, reads_values
        self._architecture = ARCHITECTURES[spec.gguf.architecture]
        self.by_name: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        self._idle = set(names.ROPE_TENSORS)

    def add_tables(self) -> None:
        spec, family = self._spec, self._spec.family
        tables = {(names.EMBEDDING, f"{family.embedding}.weight"): (spec.vocab_size, spec.hidden_size)}
        if names.HEAD in self._tensors or not spec.tied_head:
            tables[names.HEAD, f"{family.head}.weight"] = spec.vocab_size, spec.hidden_size
        self._add_norm(f"{family.final_norm}.weight", [names.FINAL_NORM], spec.hidden_size, "final_norm")
        if width := spec.embedded_width - spec.hidden_size:
            tables |= {names.LAYER_TABLE: (spec.vocab_size, width), names.LAYER_PROJECTION: (width, spec.hidden_size)}
            self._add_norm(names.LAYER_NORM[1], [names.LAYER_NORM[0]], spec.layer_input_width, "layer_input_norm")
        for (stored, name), shape in tables.items():
            self._add_matrix(name, self._take(stored, shape), shape, (Rows(0, shape[:1]),))

    def add_layer(self, index: int, layer: LayerSpec, prefix: str) -> None:
        family, stored = self._spec.family, f"blk.{index}."
        for norm, length in layer.norms.items():
            spellings = [f"{stored}{name}.weight" for name in names.NORMS[norm]]
            self._add_norm(f"{prefix}{family.norms[norm]}.weight", spellings, length, norm)
        for vector in layer.vectors:
            self._add_vector(prefix + family.vectors[vector.name], stored + names.VECTORS[vector.name], layer, vector)
        for owner in layer.owners:
            missing = {part for linear in layer.linears_of(owner) for part in linear.part_names}
            for module, parts in family.modules(of_an_expert=owner is not None):
                if missing.issuperset(parts):
                    missing.difference_update(parts)
                    self._add_module(prefix + module.format(owner), stored, layer, parts, owner)
        if layer.mixer.cache_owner is not None:
            self._idle.update(f"{stored}{name}.weight" for name in ("attn_k", "attn_v", "attn_k_norm"))
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.head_norms == "plain":
            self._expect_constant(f"{stored}attn_q_norm.weight", layer.mixer.scale * math.sqrt(layer.mixer.head_dim))
            self._expect_constant(f"{stored}attn_k_norm.weight", 1.0)

    def add_prediction_head(self) -> None:
        """It is stored as one more layer, like the last that has full attention."""
        spec, index, width = self._spec, len(self._spec.layers), self._spec.hidden_size
        layers = [layer for layer in spec.layers if layer.mixer.pool is None]
        stored = f"blk.{index}.nextn."
        if not (spec.family.prediction_head and layers and f"{stored}eh_proj.weight" in self._tensors):
            return
        own = PredictionNames(*(name.format(index) for name in spec.family.prediction_head))
        projection = self._take(f"{stored}eh_proj.weight", (width, 2 * width))
        self.add_layer(index, layers[-1], own.layer)
        norms = {"enorm": own.embedding_norm, "hnorm": own.state_norm, "shared_head_norm": own.final_norm}
        for spelling, name in norms.items():
            self._add_norm(f"{name}.weight", [f"{stored}{spelling}.weight"], width, "final_norm")
        self._add_matrix(f"{own.projection}.weight", projection, (width, 2 * width), (Rows(0, (width,)),))

    def refuse_unused(self) -> None:
        """Layers after the last are left alone: they predict further tokens, or the user has cut them off."""
        for name, tensor in self._tensors.items():
            is_later = (layer := _LAYER.match(name)) and int(layer[1]) >= len(self._spec.layers)
            if not (name in self._used or name in self._idle or is_later or name.endswith(_HARMLESS)):
                way_out = "Upgrade qinfer, or use the model's Hugging Face checkpoint."
                raise tensor.error("has no place in the model as qinfer implements it", way_out)

    def _add_module(
        self, name: str, stored: str, layer: LayerSpec, parts: tuple[Part, ...], expert: int | None
    ) -> None:
        shapes, mixer = layer.shapes, layer.mixer
        shape = sum(shapes[part][0] for part in parts), shapes[parts[0]][1]
        if (
            isinstance(mixer, LatentAttentionSpec)
            and parts == ("expansion",)
            and f"{stored}attn_k_b.weight" in self._tensors
        ):
            self._idle.add(f"{stored}attn_kv_b.weight")
            keys = self._take(f"{stored}attn_k_b.weight", (mixer.heads, mixer.latent_dim, mixer.plain_dim))
            values = self._take(f"{stored}attn_v_b.weight", (mixer.heads, mixer.value_dim, mixer.latent_dim))
            self.by_name[f"{name}.weight"] = ExpansionView(
                f"{name}.weight", keys.path, "F32", shape, 0, keys=keys, values=values
            )
            return

        table = names.MATRICES if expert is None else names.EXPERT_MATRICES
        candidates = [
            (own, held) for own, held in table if parts[0] in held and shapes.keys() >= set(held) >= set(parts)
        ]
        own, held = next(
            (each for each in candidates if f"{stored}{each[0].format(expert)}.weight" in self._tensors), candidates[0]
        )
        heights, is_stacked = [shapes[part][0] for part in held], expert is not None and "{" not in own
        stack = (layer.experts.count,) if layer.experts and is_stacked else ()
        place, runs = (expert or 0) * is_stacked, []
        for part in parts:
            first = sum(heights[: held.index(part)])
            if own in names.BY_KEY_HEAD and isinstance(mixer, DeltaSpec):
                heads = mixer.shape.key_heads
                runs.append(Rows(first // heads, (heads, shapes[part][0] // heads), (sum(heights) // heads, 1)))
            else:
                runs.append(self._rows_of(layer, part, place * sum(heights) + first))
        own = stored + own.format(expert)
        source = self._take(f"{own}.weight", (*stack, sum(heights), shape[1]))
        column_runs = (
            self._value_heads(layer, 0, 1) if parts == ("delta_out",) and self._architecture.deals_value_heads else None
        )
        self._add_matrix(f"{name}.weight", source, shape, tuple(runs), place, column_runs)
        if self._spec.biased_parts.issuperset(parts):
            self._add_floats(f"{name}.bias", self._take(f"{own}.bias", (*stack, sum(heights))), shape[:1], runs)

    def _rows_of(self, layer: LayerSpec, part: Part, first: int) -> Rows:
        height, mixer = layer.shapes[part][0], layer.mixer
        if isinstance(mixer, AttentionSpec) and part in ("query", "key") and self._architecture.pairs_rows:
            return Rows(first, (height // mixer.head_dim, 2, mixer.head_dim // 2), (mixer.head_dim, 1, 2))
        if isinstance(mixer, DeltaSpec) and part in ("delta_value", "delta_gate", "delta_strength", "delta_decay"):
            return self._value_heads(layer, first, height // mixer.shape.value_heads)
        return Rows(first, (height,))

    def _value_heads(self, layer: LayerSpec, first: int, width: int) -> Rows:
        """Return the rows of the delta rule's value heads, which have `width` each."""
        assert isinstance(layer.mixer, DeltaSpec)
        shape = layer.mixer.shape
        if not self._architecture.deals_value_heads:
            return Rows(first, (shape.value_heads * width,))
        return Rows(first, (shape.key_heads, shape.group_size, width), (width, shape.key_heads * width, 1))

    def _add_matrix(
        self,
        name: str,
        source: FileTensor,
        shape: tuple[int, int],
        runs: tuple[Rows, ...],
        place: int = 0,
        column_runs: Rows | None = None,
    ) -> None:
        """`place` is the matrix's index in a stack of them."""
        factor, stored = None, source.name.removesuffix("weight") + "scale"
        # Gemma 4's scales of experts have this name too, and hold any factors of NVFP4 already.
        is_routers = stored.endswith(names.VECTORS["expert_scales"]) and "expert_scales" in self._spec.family.vectors
        if source.type_name == "NVFP4" and stored in self._tensors and not is_routers:
            factors = self._take(stored, source.shape[:-2] or (1,))
            factor = VectorView(stored, factors.path, "F32", (1,), 0, source=factors, runs=(Rows(place, (1,)),))
        self.by_name[name] = MatrixView(
            name,
            source.path,
            source.type_name,
            shape,
            0,
            source=source,
            runs=runs,
            column_runs=column_runs,
            factor=factor,
        )

    def _add_norm(self, name: str, spellings: list[str], length: int, norm: str) -> None:
        stored = next((each for each in spellings if each in self._tensors and each not in self._used), spellings[0])
        added = self._spec.family.offset_of(norm)
        self._add_floats(name, self._take(stored, (length,)), (length,), [Rows(0, (length,))], added=added)

    def _add_vector(self, name: str, stored: str, layer: LayerSpec, vector: VectorSpec) -> None:
        runs, mixer = [Rows(0, vector.shape[:1])], layer.mixer
        if isinstance(mixer, DeltaSpec) and vector in mixer.vectors:
            # The last run of rows is that of the value heads.
            values = vector.rows[-1].size
            first = vector.shape[0] - values
            runs = [Rows(0, (first,))] * bool(first) + [
                self._value_heads(layer, first, values // mixer.shape.value_heads)
            ]
        source = self._take(stored, vector.shape)
        self._add_floats(name, source, vector.shape, runs, is_negative_exponential=vector.name == "log_decays")

    def _add_floats(
        self, name: str, source: FileTensor, shape: tuple[int, ...], runs: Iterable[Rows], **how: Any
    ) -> None:
        self.by_name[name] = VectorView(name, source.path, "F32", shape, 0, source=source, runs=tuple(runs), **how)

    def _expect_constant(self, name: str, value: float) -> None:
        """Check the weights that the converter makes up for a norm that has none."""
        self._idle.add(name)
        tensor = self._tensors.get(name)
        if (
            tensor
            and self._reads_values
            and not np.allclose(tensor.decode(tensor.read_rows(np.arange(1))).float(), value)
        ):
            raise tensor.error(f"is not {value:.4g} throughout, as this architecture has it", _MISMATCH)

    def _take(self, name: str, shape: tuple[int, ...]) -> FileTensor:
        if not (tensor := self._tensors.get(name)):
            raise QinferError(f"Tensor {name} is missing from {self._path}. {_MISMATCH}")
        # Writers add and drop axes of length 1.
        if tensor.shape[-1] != shape[-1] or [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
            raise tensor.error(f"has shape {list(tensor.shape)}, not {list(shape)}", _MISMATCH)
        self._used.add(name)
        return replace(tensor, shape=shape) if tensor.shape != shape else tensor
