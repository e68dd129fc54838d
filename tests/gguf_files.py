"""GGUF files that llama.cpp wrote, and edited copies that the `gguf` package writes."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.models import relative_error
from tests.ranks import logits_of

DATA = Path(__file__).parent / "data" / "gguf"
EXPECTED = load_file(DATA / "expected.safetensors")
NAMES = sorted(EXPECTED.keys() - {"input_ids", "positions"})


def error_of(model, name, ranks=1, backend="torch", **options):
    """Return how far a model's logits are from those that transformers gave for the file `name`."""
    logits = logits_of(model, EXPECTED["input_ids"].tolist(), ranks, backend, decoded=1, **options)
    return relative_error(logits[EXPECTED["positions"]], EXPECTED[name])


def rewritten(name, target, metadata=None, edit=None, **splitting):
    """Copy a file. A key of None is removed. `edit` changes a dict of tensors, each an array and its type."""
    reader = pytest.importorskip("gguf").GGUFReader(DATA / f"{name}.gguf")
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    if edit:
        edit(tensors)
    return written(target, values | (metadata or {}), tensors, **splitting)


def written(target, metadata, tensors=None, **splitting):
    gguf = pytest.importorskip("gguf")  # not at the top, since GPU tests that do without it import this file
    writer = gguf.GGUFWriter(target, metadata["general.architecture"], **splitting)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor_name, (data, kind) in (tensors or {}).items():
        writer.add_tensor(tensor_name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
