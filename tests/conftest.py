import collections
import gc
import itertools
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.processes import FORK_SERVERS, forked_interpreters, quicken_tritons_interpreter

# Before anything imports Triton. Where there is a GPU, the kernel tests run on it instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# When tests run side by side, idle threads of one would spin on the cores of another.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# A shell's background job starts with Ctrl-C ignored, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Tests with a `backend` of "triton" are added to `-m gpu`.
KERNEL_TESTS = Path(__file__).with_name("qkernels")
# `-m gpu` runs from a checkout, on a machine that may lack these.
MAY_BE_MISSING = ["anthropic", "auto_gptq", "bitsandbytes", "compressed_tensors", "fastapi", "gguf", "llguidance"]
MAY_BE_MISSING += ["openai", "peft", "pydantic", "starlette", "uvicorn"]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and collector.config.getoption("markexpr") == "gpu":
        missing = re.search(r"ModuleNotFoundError: (?:No module named '|import of )(\w+)", report.longreprtext)
        if missing and missing[1] in MAY_BE_MISSING:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"could not import '{missing[1]}'")
    return report


def pytest_configure(config):
    # By default xdist hands out long runs of neighbours, which would give one process all the whole models.
    if config.getoption("markexpr") == "gpu" and config.getoption("maxschedchunk", 0) is None:
        config.option.maxschedchunk = 1


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        settings = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent == KERNEL_TESTS and settings.get("backend") == "triton":
            item.add_marker(pytest.mark.gpu)
    thin_out_sweeps(items)
    yield
    if config.getoption("markexpr") == "gpu":
        items[:] = long_ones_first(items)


def thin_out_sweeps(items):
    """Of the cases of a test marked `sweep(n)`, leave every nth in the default run, and mark the others slow."""
    seen = collections.Counter()
    for item in items:
        if (sweep := item.get_closest_marker("sweep")) and sweep.kwargs.get("of", "") in item.name:
            if seen[item.function] % sweep.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of PyTorch and transformers


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings would report frozen objects as leaks


def long_ones_first(items):
    """A whole model compiles dozens of kernels. A kernel's test follows each, since xdist starts a process on two."""
    long, short = ([item for item in items if (item.path.parent == KERNEL_TESTS) == side] for side in (False, True))
    return [item for pair in itertools.zip_longest(long, short) for item in pair if item]


@pytest.fixture(scope="session", autouse=True)
def quick_interpreters():
    """Workers and commands are forks of an interpreter that has PyTorch loaded. With a GPU, they all start afresh."""
    if sys.platform != "linux" or torch.cuda.is_available():
        yield
        return
    quicken_tritons_interpreter()
    with forked_interpreters():
        yield


@pytest.fixture
def fresh_interpreters(monkeypatch):
    """For tests of how processes start and die, which must meet real ones and not their launchers."""
    monkeypatch.delenv(FORK_SERVERS, raising=False)


@pytest.fixture(autouse=True)
def card_left_usable():
    """Other processes share the card, so cached memory is given back.

    After a bad address or a failed capture, every later test of the process would fail. xdist replaces one that exits.
    """
    yield
    if torch.cuda.is_initialized():
        try:
            gc.collect()  # now, since a graph that is freed during a later capture would spoil it
            torch.randn(1, device="cuda").item()
            torch.cuda.empty_cache()
        except RuntimeError:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)
            raise


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a small random model that transformers wrote. Do not change it."""
    from tests.models import write_model

    root = tmp_path_factory.mktemp("models")

    def folder_of(name):
        if not (root / name).exists():
            write_model(name, root / name)
        return root / name

    return folder_of


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


@pytest.fixture(scope="session")
def real_model():
    from qinfer import QinferError
    from qinfer.commands.shared import DEFAULT_MODEL
    from qinfer.loaders import find_model

    try:
        source = find_model(DEFAULT_MODEL)
        source.download_tokenizer()
        source.download_weights()
    except QinferError as error:
        pytest.skip(f"needs {DEFAULT_MODEL}: {error}")
    return DEFAULT_MODEL


@pytest.fixture
def converted(tmp_path):
    """converted(source, quantization="nf4", tensor_parallel_size=2) is a new folder that `convert` wrote."""
    from qinfer.config.options import parse_options
    from qinfer.workflows.convert import convert

    count = itertools.count()

    def folder_of(source, as_hf=False, **options):
        out = tmp_path / f"converted-{next(count)}"
        convert(parse_options(source, **options), str(out), as_hf)
        return out

    return folder_of
