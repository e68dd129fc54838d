"""Writes an ordinary Hugging Face checkpoint, with the family's standard tensor names."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from qkernels import CODE_BITS, Groups, WeightKind

from ..checkpoint import usual_name
from ..formats.native import blanks_of, tensors_of
from ..formats.words import WIDTHS
from ..model import StoredModel
from ..spec import ModelSpec
from ..stored import StoredTensor
from ..tensor_file import Blanks, TensorFile, blank, in_files, write_rows
from ..weight_types import WeightTypes
from .bnb import BitsandbytesEncoding
from .encoding import BAND_UNIT, Encoding, Export, Targets, cannot_export, check_no_adapter_beside
from .fp8 import Fp8Encoding
from .gptq import GptqEncoding, check_shape
from .unrotated import UnrotatedMatrix
from .writer import FILE_BYTES, write_json, write_text_files

_BAND_VALUES = 1 << 22
_WRITTEN_KINDS = {"nf4", "fp4", "fp8", *(f"int{bits}" for bits in WIDTHS)}


class HfWriter:
    def __init__(self, model: StoredModel, types: WeightTypes, folder: Path) -> None:
        self._model, self._folder = model, folder
        self.check_family(model.spec)
        check_no_adapter_beside(model)
        first = model.part(0, *model.spec.layers[0].quantizable_parts()[0]).matrix
        if types.rotates or first.layout.codec.is_rotated:
            way_out = "Convert the 16-bit model that it was made from, with --quant gptq --format hf."
            if not (model.spec.format and "gptq" in model.spec.format.names):
                cannot_export("other tools do not read its rotated integers", way_out)
            logging.getLogger("qinfer").warning(
                f"Other tools do not read rotated GPTQ, so it is written in 8 bits. For fewer: {way_out}"
            )
        self._vectors = {usual_name(tensor.name): tensor for tensor in _vectors(model)}
        self._modules = _tables(model, types.head)
        for layer, spec in enumerate(model.spec.layers):
            for owner in spec.owners:
                self._add_linears(layer, owner, types.layers)
        self._encoding = self._choose_encoding()
        if isinstance(self._encoding, GptqEncoding) and model.head is None:
            # auto-gptq would load zeros into a tied head that is not stored, and then tie the embedding to those.
            self._modules.append(Export(model.spec.family.head, model.embedding, range(model.spec.vocab_size)))

        blanks = {name: blank(tensor.dtype, *tensor.shape) for name, tensor in self._vectors.items()}
        for module in self._modules:
            blanks |= {f"{module.name}.{suffix}": each for suffix, each in self._blanks(module).items()}
        parts = list(in_files(blanks, FILE_BYTES))
        names = [f"model-{index:05}-of-{len(parts):05}" for index in range(1, len(parts) + 1)]
        self._files = [
            TensorFile(folder / f"{name if len(parts) > 1 else 'model'}.safetensors", part)
            for name, part in zip(names, parts, strict=True)
        ]
        self._targets = {name: tensor for file in self._files for name, tensor in file.tensors.items()}

    @staticmethod
    def check_family(spec: ModelSpec) -> None:
        """Raise if no model of this architecture can be written. It needs no weights."""
        if spec.family.why_no_export:
            cannot_export(spec.family.why_no_export)
        if spec.format and (name := spec.format.names[0]) in ("nvfp4", "mxfp4", "gguf"):
            cannot_export(f"qinfer does not write {name} matrices for other tools")
        if not spec.family.exports_experts and any(layer.experts for layer in spec.layers):
            cannot_export("other tools read this family's experts only from one stacked tensor")

    @staticmethod
    def check_calibration(spec: ModelSpec, kind: WeightKind) -> None:
        """Raise if a GPTQ calibration of this kind could not be written. It needs no weights."""
        for layer in spec.layers:
            for part, _ in layer.quantizable_parts():
                check_shape(CODE_BITS[kind], f"its {part} matrix", *layer.shapes[part])

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self._files)

    def write(self, on_progress: Callable[[int], None]) -> None:
        for file in self._files:
            file.create()
        for name, tensor in self._vectors.items():
            write_rows(self._targets[name], tensor.read())
        for module in self._modules:
            self._write_module(module, on_progress)

        additions = {}
        if self._encoding:
            family = self._model.spec.family
            quantized = [module for module in self._modules if module.layout.kind != "dense"]
            # A tied head is no module of the files, but it is one of the model.
            others = {module.name for module in self._modules} - {module.name for module in quantized}
            others |= set() if self._model.head else {family.head}
            settings = self._encoding.finish(
                list(map(self._targets_of, quantized)), sorted(others - {family.embedding})
            )
            additions = {"quantization_config": settings}
            if isinstance(self._encoding, GptqEncoding):
                write_json(self._folder / "quantize_config.json", settings)
        write_text_files(self._model, self._folder, additions)
        if len(self._files) > 1:
            weight_map = {name: tensor.path.name for name, tensor in self._targets.items()}
            metadata = {"total_size": sum(tensor.nbytes for tensor in self._targets.values())}
            write_json(self._folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})

    def _add_linears(self, layer: int, expert: int | None, kind: WeightKind) -> None:
        """Add a layer's or expert's linears under the family's first-listed names, even if the source uses others."""
        model, family = self._model, self._model.spec.family
        linears = model.spec.layers[layer].linears_of(expert)
        linear_of = {part: linear for linear in linears for part in linear.part_names}
        missing = set(linear_of)
        for suffix, parts in family.modules(of_an_expert=expert is not None):
            if missing.issuperset(parts):
                missing.difference_update(parts)
                name = family.layer.format(layer) + suffix.format(expert)
                first, last = (model.part(layer, part, expert) for part in (parts[0], parts[-1]))
                linear = linear_of[parts[0]]
                matrix = first.matrix.quantized(kind, Groups()) if linear.quantizable else first.matrix
                if matrix.layout.codec.is_rotated:
                    matrix = UnrotatedMatrix.of(matrix, model.factors(layer, linear), linear.factor_run(expert))
                self._modules.append(Export(name, matrix, range(first.rows.start, last.rows.stop)))
                if model.spec.biased_parts.issuperset(parts):
                    self._vectors[f"{name}.bias"] = model.bias(first.module)

    def _choose_encoding(self) -> Encoding | None:
        quantized = [module for module in self._modules if module.layout.kind != "dense"]
        if self._modules[0].layout.kind != "dense":
            cannot_export("other tools do not read a quantized embedding (--quantize-head)")
        if len(kinds := {module.layout.kind for module in quantized}) > 1 and kinds <= _WRITTEN_KINDS:
            cannot_export(f"it mixes {' and '.join(sorted(kinds))} matrices")
        if unwritable := sorted(kinds - _WRITTEN_KINDS):
            cannot_export(f"qinfer does not write {unwritable[0]} matrices for other tools")
        if kinds in ({"nf4"}, {"fp4"}):
            if any(layer.experts for layer in self._model.spec.layers):
                logging.getLogger("qinfer").warning("transformers cannot open experts in NF4. It can in --quant fp8.")
            return BitsandbytesEncoding(kinds.pop(), self._model.dtype)
        if kinds == {"fp8"}:
            return Fp8Encoding(quantized)
        return GptqEncoding(quantized) if kinds else None

    def _blanks(self, module: Export) -> Blanks:
        encoding = None if module.layout.kind == "dense" else self._encoding
        return encoding.blanks(module) if encoding else blanks_of(module.layout)

    def _targets_of(self, module: Export) -> Targets:
        return {suffix: self._targets[f"{module.name}.{suffix}"] for suffix in self._blanks(module)}

    def _write_module(self, module: Export, on_progress: Callable[[int], None]) -> None:
        layout, targets = module.layout, self._targets_of(module)
        height = max(_BAND_VALUES // layout.columns // BAND_UNIT, 1) * BAND_UNIT
        for start in range(0, layout.rows, height):
            band = range(start, min(start + height, layout.rows))
            if self._encoding and layout.kind != "dense":
                self._encoding.write_band(module, band, targets)
            else:
                write_rows(targets["weight"], tensors_of(module.read(band))["weight"], start)
            on_progress(sum(target.nbytes for target in targets.values()) * len(band) // layout.rows)


def _tables(model: StoredModel, kind: WeightKind) -> list[Export]:
    tables = {model.spec.family.embedding: model.embedding, model.spec.family.head: model.head}
    matrices = {name: each.quantized(kind, Groups()) for name, each in tables.items() if each}
    matrices |= {each.module.name: each for each in (model.layer_table, model.layer_projection) if each}
    return [Export(name, each, range(each.layout.rows)) for name, each in matrices.items()]


def _vectors(model: StoredModel) -> Iterator[StoredTensor]:
    yield model.final_norm()
    if model.layer_table:
        yield model.layer_input_norm()
    for index, layer in enumerate(model.spec.layers):
        yield from (model.norm(index, norm) for norm in layer.norms)
        yield from (model.vector(index, vector) for vector in layer.vectors)
