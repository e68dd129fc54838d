"""Matches an adapter's tensors with a model's parameters. It reads no values."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..blocks import Part
from ..checkpoint import usual_name
from ..errors import QinferError
from ..spec import ModelSpec
from ..stored import StoredTensor
from .config import LoraConfig
from .tensors import OTHER_BASE, Roles, by_module
from .update import LowRank, RecentTensors, Update

# A part of a layer, or of one of its experts.
Place = tuple[int, int | None, Part]

# PEFT wraps the module of stacked experts once for each of its parameters.
_STACKED = re.compile(r"(.*\.experts)(\.base_layer)*")
_EXPERT = re.compile(r"(?<=\.)\d+(?=\.)")
_MERGE_IT = "Merge the adapter with PEFT's merge_and_unload()."
_GATE_UP: tuple[Part, ...] = ("gate", "up")
_DOWN: tuple[Part, ...] = ("down",)


@dataclass
class Adapter:
    config: LoraConfig
    files: set[Path]
    parts: dict[Place, Update] = field(default_factory=dict)
    # The matrices outside the layers, by module. Their `weight` may have another number of rows than the base's.
    tables: dict[str, Update] = field(default_factory=dict)
    unties_head: bool = False
    # These are by the name of the model's tensor. Vectors are all the rest, and the model checks that it has each.
    vectors: dict[str, StoredTensor] = field(default_factory=dict)
    biases: dict[str, StoredTensor] = field(default_factory=dict)
    added_biases: dict[str, tuple[StoredTensor, float]] = field(default_factory=dict)


def match_adapter(
    config: LoraConfig, tensors: Sequence[StoredTensor], spec: ModelSpec, tables: Iterable[str]
) -> Adapter:
    """`tables` are the model's matrices outside the layers."""
    if not tensors:
        raise QinferError(f"The adapter in {config.settings.path.parent} has no tensors. Save it again.")
    adapter = Adapter(config, {config.settings.path, *(tensor.path for tensor in tensors)})
    matcher, tables, stacked = _Matcher(adapter, spec), set(tables), []
    for name, roles in by_module(tensors).items():
        usual = usual_name(f"{name}.")[:-1]
        if usual in tables:
            matcher.add_table(name, usual, roles)
        elif found := matcher.linear_named(usual):
            matcher.add_linear(name, *found, roles)
        elif _STACKED.fullmatch(usual) and "a" in roles and (found_layer := matcher.layer_of(usual)):
            stacked.append((name, found_layer[0], *matcher.take_pair(roles, "a", "b")))
        elif (in_layer := matcher.layer_of(usual)) and in_layer[1] in spec.family.idle_modules:
            continue
        else:
            matcher.add_vectors(usual, roles)
        for tensor in roles.values():
            raise no_place(tensor)
    matcher.add_stacked(stacked)
    return adapter


def no_place(tensor: StoredTensor) -> QinferError:
    return tensor.error("matches nothing in the model", OTHER_BASE)


class _Matcher:
    """Its methods remove from `roles` the tensors that they find a place for."""

    def __init__(self, adapter: Adapter, spec: ModelSpec) -> None:
        self._adapter, self._config, self._spec, family = adapter, adapter.config, spec, spec.family
        self._layer_name = re.compile(re.escape(family.layer).replace(r"\{\}", r"(\d+)") + "(.*)")
        self._recent = RecentTensors()

    def layer_of(self, name: str) -> tuple[int, str] | None:
        match = self._layer_name.fullmatch(name)
        return (int(match[1]), match[2]) if match and int(match[1]) < len(self._spec.layers) else None

    def linear_named(self, name: str) -> tuple[int, int | None, tuple[Part, ...]] | None:
        """Return the layer, the expert and the parts of a linear module. The base may store them under other names."""
        if not (found := self.layer_of(name)):
            return None
        index, own = found
        layer, number = self._spec.layers[index], _EXPERT.search(own)
        if (expert := int(number[0]) if number else None) not in layer.owners:
            return None
        held = {part for linear in layer.linears_of(expert) for part in linear.part_names}
        # One name may stand for a dense layer's MLP and for another's shared expert.
        modules = self._spec.family.modules(of_an_expert=expert is not None)
        fitting = (parts for each, parts in modules if each.format(expert) == own and held.issuperset(parts))
        return next(((index, expert, parts) for parts in fitting), None)

    def add_linear(self, name: str, layer: int, expert: int | None, parts: tuple[Part, ...], roles: Roles) -> None:
        shape = self._shape_of(layer, parts)
        update = self._update(name, roles, shape, roles.pop("weight", None) or roles.get("original"))
        is_parameter = self._config.targets_parameter(f"{name}.weight")
        # PEFT renames the targets of experts and routers, whose modules differ between versions of transformers.
        keeps_its_name = expert is None and parts != ("router",) and not is_parameter
        if update.low_rank and keeps_its_name and (key := self._config.why_not_targeted(name)):
            raise update.low_rank.a.error(f'is for a module that "{key}" leaves out', "Correct that key.")
        roles.pop("original", None)
        original_bias = roles.pop("original_bias", None)
        bias, added = roles.pop("bias", original_bias), roles.pop("added_bias", None) if update.low_rank else None
        for tensor in filter(None, (bias, added)):
            if not self._spec.biased_parts.issuperset(parts):
                way_out = 'qinfer takes "bias" and "lora_bias" only for modules that have a bias in the base model.'
                raise tensor.error("is a bias for a module that has none", way_out)
            _expect(tensor, shape[:1])
        for part, rows in self._rows_of(layer, parts):
            if update.weight or update.low_rank:
                self._add((layer, expert, part), replace(update, rows=rows))
        if bias:
            self._adapter.biases[f"{usual_name(name)}.bias"] = bias
        if added and update.low_rank:
            self._adapter.added_biases[f"{usual_name(name)}.bias"] = added, update.low_rank.scale

    def add_table(self, name: str, usual: str, roles: Roles) -> None:
        original, weight = roles.pop("original", None), roles.pop("weight", None)
        is_own_copy = bool(weight) and self._config.saves_whole(name)
        shared_by_other = self._adapter.tables.get(usual, Update(range(0))).weight
        update = self._update(name, roles, None, weight or original or shared_by_other)
        if tokens := roles.pop("tokens", None):
            update = replace(update, tokens=(tuple(self._config.token_indices(name)), tokens))
        self._adapter.tables[usual] = update

        family = self._spec.family
        if self._spec.tied_head and usual in (family.embedding, family.head):
            # A wrapper changes only its own module, but the weight under it is that of both.
            is_own = is_own_copy or bool(update.low_rank) or bool(tokens and usual == family.head)
            self._adapter.unties_head |= is_own and not self._config.keeps_tying
            other = family.head if usual == family.embedding else family.embedding
            shared = original or (None if is_own_copy else weight)
            if shared and not (theirs := self._adapter.tables.get(other, Update(range(0)))).weight:
                self._adapter.tables[other] = replace(theirs, weight=shared)

    def add_vectors(self, module: str, roles: Roles) -> None:
        for role, original in (("weight", "original"), ("bias", "original_bias")):
            if tensor := roles.pop(original, None):
                roles.setdefault(role, tensor)
        while roles:
            role, tensor = roles.popitem()
            self._adapter.vectors[f"{module}.{role}"] = tensor

    def add_stacked(self, pairs: Sequence[tuple[str, int, StoredTensor, StoredTensor]]) -> None:
        """Add `target_parameters` for stacked experts. Only its shapes tell which parameter a pair belongs to."""

        def parts_of(layer: int, shape: tuple[int, int]) -> tuple[Part, ...] | None:
            options = (_GATE_UP, _DOWN) if self._spec.layers[layer].experts else ()
            return next((parts for parts in options if self._shape_of(layer, parts) == shape), None)

        # Early releases of PEFT took every stack for [expert, in, out], and so learned the transposed product.
        transposed = any(parts_of(layer, (b.shape[0], a.shape[1])) is None for _, layer, a, b in pairs)
        for name, layer, a, b in pairs:
            experts, product = self._spec.layers[layer].experts, LowRank(a, b, 0, transposed, recent=self._recent)
            if not (experts and (parts := parts_of(layer, product.shape))):
                raise no_place(a)
            module = name.replace(".base_layer", "")
            rank, scale = self._config.rank_and_scale(f"{module}.{'_'.join(parts)}_proj")
            _check_rank(a, b, rank * experts.count)
            alternates = self._spec.family.alternates_gate_and_up and parts == _GATE_UP
            for expert in range(experts.count):
                own = replace(product, scale=scale, expert=expert, experts=experts.count)
                for at, (part, rows) in enumerate(self._rows_of(layer, parts)):
                    own_rows = range(at, 2 * len(rows), 2) if alternates else rows
                    self._add((layer, expert, part), Update(own_rows, low_rank=own))

    def take_pair(self, roles: Roles, first: str, second: str) -> tuple[StoredTensor, StoredTensor]:
        a, b = roles.pop(first, None), roles.pop(second, None)
        for tensor in filter(None, (a, b)):
            if not (a and b):
                raise tensor.error("lacks the other matrix of its pair", "Save or download the adapter again.")
            if len(tensor.shape) != 2 or 0 in tensor.shape:
                raise tensor.error(f"has shape {list(tensor.shape)}, and is no matrix", "Save the adapter again.")
        assert a
        assert b
        return a, b

    def _update(self, name: str, roles: Roles, shape: tuple[int, int] | None, weight: StoredTensor | None) -> Update:
        """A table has no `shape` here, since the adapter may change the size of the vocabulary."""
        product, magnitudes = None, None
        is_embedding = shape is None and not roles.keys().isdisjoint(("table_a", "table_b"))
        if is_embedding or "a" in roles or "b" in roles:
            a, b = self.take_pair(roles, *(("table_a", "table_b") if is_embedding else ("a", "b")))
            parameter = f"{name}.weight"
            rank, scale = self._config.rank_and_scale(parameter if self._config.targets_parameter(parameter) else name)
            _check_rank(a, b, rank)
            product = LowRank(a, b, scale, is_embedding, recent=self._recent)
            if self._config.is_dora:
                magnitudes = roles.pop("magnitudes", None)
                if is_embedding:
                    raise a.error('is for an embedding, where qinfer does not implement "use_dora"', _MERGE_IT)
                if not magnitudes:
                    raise a.error('has no magnitudes, though "use_dora" is set', "Save the adapter again.")
                _expect(magnitudes, b.shape[:1])
        update = Update(range(0), weight, None, product, magnitudes)
        if shape:
            check_shape(update, shape)
        return update

    def _add(self, place: Place, update: Update) -> None:
        if self._adapter.parts.setdefault(place, update) is not update:
            tensor = update.low_rank.a if update.low_rank else update.weight
            assert tensor
            raise tensor.error("changes a matrix that another tensor changes too", "Save one adapter at a time.")

    def _shape_of(self, layer: int, parts: Sequence[Part]) -> tuple[int, int]:
        shapes = self._spec.layers[layer].shapes
        return sum(shapes[part][0] for part in parts), shapes[parts[0]][1]

    def _rows_of(self, layer: int, parts: Sequence[Part]) -> Iterator[tuple[Part, range]]:
        for at, part in enumerate(parts):
            first = sum(self._spec.layers[layer].shapes[each][0] for each in parts[:at])
            yield part, range(first, self._shape_of(layer, parts[: at + 1])[0])


def check_shape(update: Update, shape: tuple[int, int]) -> None:
    if update.weight:
        _expect(update.weight, shape)
    if (product := update.low_rank) and product.shape != shape:
        raise product.a.error(f"is for a matrix of shape {list(product.shape)}, not {list(shape)}", OTHER_BASE)
    if update.tokens:
        indices, values = update.tokens
        _expect(values, (len(indices), shape[1]))
        if not all(0 <= each < shape[0] for each in indices):
            raise values.error(f"is for tokens outside the vocabulary of {shape[0]}", OTHER_BASE)


def _check_rank(a: StoredTensor, b: StoredTensor, rank: int) -> None:
    for tensor, found in ((a, a.shape[0]), (b, b.shape[1])):
        if found != rank:
            raise tensor.error(f'has rank {found}, where "r" and "rank_pattern" give {rank}', "Correct those keys.")


def _expect(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise tensor.error(f"has shape {list(tensor.shape)}, not {list(shape)}", OTHER_BASE)
