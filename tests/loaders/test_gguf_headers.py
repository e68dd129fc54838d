"""A header that is cut short, or that lies, gets one error, with little time and memory."""

import random
import resource
import signal
import sys
from contextlib import contextmanager

import gguf
import psutil
import pytest

from qinfer import QinferError
from qinfer.config.options import parse_options
from qinfer.planning.load_plan import find_source, open_model, plan_load
from tests.gguf_files import DATA, NAMES, written

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")

SPARE_BYTES, CPU_SECONDS = 256 << 20, 10
LIES = (0, 1, 3, 255, 1 << 16, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 40, (1 << 63) - 1, (1 << 64) - 1)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@contextmanager
def capped():
    before = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("The header takes too long."))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, before[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


def plan(path):
    options = parse_options(str(path), device="cpu")
    plan_load(open_model(find_source(options), options), options)


def refusal_of(content, folder):
    """Do all that comes before loading the weights, and return the error if there is one."""
    # A header is cached by its file's name, size and time, and these come faster than the clock ticks.
    (path := folder / f"{hash(content)}.gguf").write_bytes(content)
    try:
        with capped():
            plan(path)
    except QinferError as error:
        [line] = str(error).split("\n")
        return line
    finally:
        path.unlink()
    return None


def numbers_in(name):
    """Return the places of a header's numbers, as `gguf` finds them: those that lay the file out, and the settings."""
    reader, layout, settings = gguf.GGUFReader(DATA / f"{name}.gguf"), [], []

    def places(field):
        return [(part.ctypes.data - reader.data.ctypes.data, part.itemsize) for part in field.parts]

    for field in reader.fields.values():
        parts = places(field)
        if field.name.startswith("GGUF."):
            (settings if field.name == "GGUF.version" else layout).extend(parts)
        elif field.types[0] == gguf.GGUFValueType.STRING:
            layout += [parts[0], parts[3]]
        elif field.types[0] == gguf.GGUFValueType.ARRAY:
            layout += [parts[0], parts[4]]
            settings += [parts[2], parts[3], parts[-1]]
        else:
            settings += [parts[2], *[parts[3]] * 3]
    for tensor in reader.tensors:
        name_length, _, axes, first_axis, ggml_type, offset = places(tensor.field)
        layout += [name_length, axes, offset]
        # A vector of a prediction head, if its padding hides the lie, costs only the head.
        (settings if tensor.name.startswith("blk.2.") else layout).append(first_axis)
        settings.append(ggml_type)  # two types may have one size
    return layout, settings


def with_a_lie(content, places, generator):
    at, size = generator.choice(places)
    truth = int.from_bytes(content[at : at + size], "little")
    lies = {lie % 256**size for lie in (*LIES, truth - 1, truth + 1, 2 * truth)} - {truth}
    return content[:at] + generator.choice(sorted(lies)).to_bytes(size, "little") + content[at + size :]


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    path, generator = DATA / "qwen3_moe.gguf", random.Random(0)
    content, header_bytes = path.read_bytes(), gguf.GGUFReader(path).data_offset
    in_header, in_weights = generator.sample(range(4, header_bytes), 150), range(header_bytes, len(content) - 32, 4001)
    for length in (*range(4, 32), *in_header, *in_weights):
        assert "truncated" in refusal_of(content[:length], tmp_path), length


@pytest.mark.sweep(13)
@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_count_or_size_is_refused_and_no_setting_crashes(tmp_path, name):
    plan(path := DATA / f"{name}.gguf")  # so that imports are not under the cap
    content, (layout, settings), generator = path.read_bytes(), numbers_in(name), random.Random(name)
    for _ in range(100):
        assert refusal_of(with_a_lie(content, layout, generator), tmp_path)
    # Another number may describe another valid model.
    refusals = {refusal_of(with_a_lie(content, settings, generator), tmp_path) for _ in range(100)}
    assert len(refusals) > 20


@pytest.mark.parametrize(("item_type", "item_bytes"), [(8, 1 << 30), (12, 0)])
def test_a_large_file_does_not_make_a_long_header_believable(tmp_path, item_type, item_bytes):
    path = written(tmp_path / "model.gguf", {"general.architecture": "llama", "long": ["a"]})
    start = path.read_bytes().partition(b"long")[0] + b"long" + (9).to_bytes(4, "little")
    count = 1 if item_bytes else 1 << 28
    with path.open("wb") as file:
        file.write(start + item_type.to_bytes(4, "little") + count.to_bytes(8, "little"))
        file.write(item_bytes.to_bytes(8, "little"))
        file.truncate(4 << 30)  # it is sparse
    with capped(), pytest.raises(QinferError, match=r"damaged: it (is longer than 64 MiB|lists 268435456 items)"):
        plan(path)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"", "is no GGUF file"),
        (b"<!DOCTYPE html>", "is no GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1"),
    ],
)
def test_other_contents_are_named(tmp_path, start, words):
    assert words in refusal_of(start, tmp_path)


def test_a_type_of_a_fork_is_refused_by_its_number(tmp_path):
    path = DATA / "llama.gguf"
    reader, content = gguf.GGUFReader(path), bytearray(path.read_bytes())
    content[reader.tensors[0].field.parts[4].ctypes.data - reader.data.ctypes.data] = 144
    assert "type number 144" in refusal_of(bytes(content), tmp_path)
