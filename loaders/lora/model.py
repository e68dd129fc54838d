"""A stored model with an adapter. Unquantized matrices have it merged in, and quantized ones run it beside them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from qkernels import WeightLayout

from ..blocks import LinearSpec, Part
from ..errors import QinferError
from ..formats import Module, PlainMatrix, StoredMatrix
from ..model import StoredModel, StoredPart
from ..stored import StoredTensor
from .adapter import Place, check_shape, match_adapter, no_place
from .beside import joint_rank
from .config import LoraConfig
from .merged import MergedMatrix, RestoredMatrix
from .tensors import OTHER_BASE
from .update import Update

_USE_16_BITS = "Give the adapter the model's 16-bit checkpoint, with --quant."


@dataclass(frozen=True, slots=True, kw_only=True)
class _SummedBias(StoredTensor):
    own: StoredTensor
    added: StoredTensor
    scale: float

    def read_rows(self, rows: range) -> Tensor:
        return self.own.read_rows(rows).float() + self.scale * self.added.read_rows(rows).float()


class AdaptedModel(StoredModel):
    """Making one checks all of the adapter against the base, and reads no values."""

    def __init__(self, base: StoredModel, config: LoraConfig, tensors: Sequence[StoredTensor]) -> None:
        vars(self).update(vars(base))
        family, others = base.spec.family, (base.layer_table, base.layer_projection)
        tables = [family.embedding, family.head, *(each.module.name for each in others if each)]
        self._base, self._adapted = base, dict[str, StoredMatrix]()
        self._adapter = match_adapter(config, tensors, replace(base.spec, tied_head=base.head is None), tables)
        self._adapt_tables()
        self._check_vectors()

        self._beside = {place: update for place, update in self._adapter.parts.items() if self._runs_beside(place)}
        self._check_quantized_parts()
        self._ranks: dict[tuple[int, str], int] = {}
        for layer, expert in {place[:2] for place in self._beside}:
            for linear in self.spec.layers[layer].linears_of(expert):
                rank = joint_rank(self.updates_beside(layer, linear, expert))
                self._ranks[layer, linear.name] = max(rank, self.rank_beside(layer, linear))

    @property
    def dtype(self) -> torch.dtype:
        return self._base.dtype

    @property
    def files(self) -> set[Path]:
        return self._base.files | self._adapter.files

    @property
    def has_adapter_beside(self) -> bool:
        return bool(self._beside)

    def for_rank(self, rank: int, ranks: int) -> Self:
        if (base := self._base.for_rank(rank, ranks)) is self._base:
            return self
        own = copy.copy(self)
        own._base, own._adapted = base, {}
        own._adapt_tables()
        return own

    def prediction_head(self) -> StoredModel:
        head = self._base.prediction_head()
        head.spec = replace(head.spec, vocab_size=self.spec.vocab_size)
        return head

    def part(self, layer: int, part: Part, expert: int | None) -> StoredPart:
        stored = self._base.part(layer, part, expert)
        if (name := stored.matrix.module.name) not in self._adapted:
            self._adapted[name] = self._with_updates(stored.matrix, layer, expert)
        # What has been calibrated was made from the merged matrix.
        return replace(stored, matrix=self._replaced.get(name) or self._adapted[name])

    def rank_beside(self, layer: int, linear: LinearSpec) -> int:
        return self._ranks.get((layer, linear.name), 0)

    def updates_beside(self, layer: int, linear: LinearSpec, expert: int | None) -> list[Update | None]:
        return [self._beside.get((layer, expert, part)) for part in linear.part_names]

    def bias(self, module: Module) -> StoredTensor:
        own, name = self._base.bias(module), f"{module.name}.bias"
        if saved := self._adapter.biases.get(name):
            own = replace(saved, name=name)
        if added := self._adapter.added_biases.get(name):
            return _SummedBias(name, own.path, own.type_name, own.shape, 0, own=own, added=added[0], scale=added[1])
        return own

    def _vector(self, name: str, *shape: int) -> StoredTensor:
        own = self._base._vector(name, *shape)
        if not (saved := self._adapter.vectors.get(name)):
            return own
        if saved.shape != shape:
            raise saved.error(f"has shape {list(saved.shape)}, not {list(shape)}", OTHER_BASE)
        return replace(saved, name=name)

    def _adapt_tables(self) -> None:
        base, family, updates = self._base, self.spec.family, dict(self._adapter.tables)
        saved = (updates[name].weight for name in (family.embedding, family.head) if name in updates)
        if sizes := [weight.shape[0] for weight in saved if weight and weight.shape]:
            config = base.spec.config.overlaid({"vocab_size": sizes[0]})
            self.spec = replace(self.spec, vocab_size=sizes[0], config=config)
        head = base.head or (base.embedding if self._adapter.unties_head else None)
        if not head and (own := updates.get(family.head)):
            updates.setdefault(family.embedding, own)

        def adapted(table: StoredMatrix, name: str, rows: int) -> StoredMatrix:
            return self._adapted_table(table, Module(name, (rows,), table.module.columns), updates.get(name))

        self.embedding = adapted(base.embedding, family.embedding, self.spec.vocab_size)
        self.head = head and adapted(head, family.head, self.spec.vocab_size)
        if table := base.layer_table:
            self.layer_table = adapted(table, table.module.name, self.spec.vocab_size)
        if table := base.layer_projection:
            self.layer_projection = adapted(table, table.module.name, table.module.rows)

    def _adapted_table(self, table: StoredMatrix, module: Module, update: Update | None) -> StoredMatrix:
        shape, update = (module.rows, module.columns), replace(update or Update(range(0)), rows=range(module.rows))
        check_shape(update, shape)
        if update.weight:
            table = PlainMatrix(module, WeightLayout("dense", *shape, update.weight.dtype), update.weight)
        elif table.module.rows != module.rows:
            raise QinferError(
                f"The adapter in {self._adapter.config.settings.path.parent} has a vocabulary of {module.rows} tokens, "
                f"but lacks {module.name}, which has {table.module.rows}. Save it with save_embedding_layers=True."
            )
        is_rotated = table.layout.codec.is_rotated
        if not (update.tokens or update.low_rank):
            # A rotated table's name is also that of its factors.
            return table if is_rotated else replace(table, module=module)
        source = RestoredMatrix.of(table, self._base.table_factors(table), self.dtype) if is_rotated else table
        merged = MergedMatrix.of(source, [(update.rows, replace(update, weight=None))], self.dtype)
        return replace(merged, module=module)

    def _check_vectors(self) -> None:
        if not self._adapter.vectors:
            return
        known = [self.final_norm(), *([self.layer_input_norm()] if self.layer_table else [])]
        for index, layer in enumerate(self.spec.layers):
            known += (self.norm(index, norm) for norm in layer.norms)
            known += (self.vector(index, vector) for vector in layer.vectors)
        for name in sorted(self._adapter.vectors.keys() - {each.name for each in known}):
            raise no_place(self._adapter.vectors[name])

    def _runs_beside(self, place: Place) -> bool:
        layer, expert, part = place
        return self.part(layer, part, expert).matrix.layout.codec.is_quantized

    def _with_updates(self, matrix: StoredMatrix, layer: int, expert: int | None) -> StoredMatrix:
        """Merge the updates of all the matrix's parts, unless it is to stay quantized."""
        updates, stays_quantized = [], matrix.layout.codec.is_quantized
        for linear in self.spec.layers[layer].linears_of(expert):
            for part in linear.part_names:
                update = self._adapter.parts.get((layer, expert, part))
                if update and (stored := self._base.part(layer, part, expert)).matrix.module == matrix.module:
                    updates.append((stored.rows, update))
                    stays_quantized &= linear.quantizable and not update.weight
                    if update.weight and matrix.layout.codec.is_rotated:
                        raise update.weight.error("replaces a matrix that is stored rotated", _USE_16_BITS)
        return matrix if stays_quantized or not updates else MergedMatrix.of(matrix, updates, self.dtype)

    def _check_quantized_parts(self) -> None:
        for update in self._beside.values():
            if update.magnitudes:
                raise update.magnitudes.error('is for "use_dora", which cannot run on a quantized matrix', _USE_16_BITS)
        # `convert` sorts the neurons of an act-order MLP, and does not keep their first order.
        for layer in {layer for layer, _, _ in self._adapter.parts} if self.shards else ():
            spec = self.spec.layers[layer]
            mlps = [linear for linear in spec.linears if linear.sorted_like]
            parts = {part for linear in mlps for part in (*linear.part_names, linear.sorted_like)}
            is_adapted = any((layer, owner, part) in self._adapter.parts for owner in spec.owners for part in parts)
            if is_adapted and any(self._base.part(layer, *at).matrix.is_reordered for at in spec.quantizable_parts()):
                raise QinferError(
                    f"{self.folder} was converted from an act-order checkpoint, so its neurons are not in the "
                    "adapter's order. Give the adapter that checkpoint itself."
                )
