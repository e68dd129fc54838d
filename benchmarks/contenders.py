"""qinfer and its peer behind one interface. Each is measured in a fresh process."""

import importlib.util
import multiprocessing
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

import torch

from qinfer.config.options import parse_options
from qinfer.engine.engine import Engine
from qinfer.planning.hardware import this_machine
from qinfer.sampling_params import SamplingParams
from qinfer.workflows.load import prepare_model

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Loaded:
    generate: Callable[[list[int], int], list[float]]  # greedily, exactly this many tokens; returns when each came
    weight_bytes: list[int]  # of each rank


class Contender(Protocol):
    @property
    def label(self) -> str: ...

    def import_libraries(self) -> None: ...

    def load(self, folder: Path, context: int, /) -> AbstractContextManager[Loaded]: ...


@dataclass(frozen=True, slots=True)
class Qinfer:
    quant: str | None  # None is as stored
    ranks: int = 1
    backend: str = "auto"
    quantize_head: bool = False

    @property
    def label(self) -> str:
        return f"qinfer{f' --quant {self.quant}' if self.quant else ''} --tp {self.ranks}"

    def import_libraries(self) -> None:
        """Do nothing: this process has its imports, and the workers' count as load time."""

    @contextmanager
    def load(self, folder: Path, context: int) -> Iterator[Loaded]:
        def generate(prompt: list[int], tokens: int) -> list[float]:
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            return [time.perf_counter() for _ in engine.generate(engine.prepare(prompt, params))]

        options = parse_options(
            folder,
            quantization=self.quant,
            tensor_parallel_size=self.ranks,
            backend=self.backend,
            quantize_head=self.quantize_head,
            draft="none",  # no peer has one, and random weights repeat themselves
        )
        with prepare_model(options) as load_plan, closing(Engine(load_plan)) as engine:
            engine.start([context])
            yield Loaded(generate, [rank.weight_bytes for rank in engine.ranks])


@dataclass(frozen=True, slots=True)
class Transformers:
    nf4: bool

    @property
    def label(self) -> str:
        return "transformers, " + ("bitsandbytes NF4" if self.nf4 else "as stored")

    def import_libraries(self) -> None:
        import bitsandbytes  # noqa: F401
        import transformers.modeling_utils

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    @contextmanager
    def load(self, folder: Path, context: int) -> Iterator[Loaded]:
        from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

        def generate(prompt: list[int], tokens: int) -> list[float]:
            ids, times = torch.tensor([prompt], device=model.device), []
            # The streamer gets the prompt, and then each token on the host.
            streamer = SimpleNamespace(put=lambda token: times.append(time.perf_counter()), end=lambda: None)
            model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, streamer=streamer)
            return times[1:]

        options: dict[str, Any] = {"device_map": "cuda" if torch.cuda.is_available() else "cpu"}
        if self.nf4:
            dtype = AutoConfig.from_pretrained(folder).dtype
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        # By address, so that a tied head counts once.
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
        yield Loaded(generate, [sum(sizes.values())])


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def describe_machine() -> str:
    machine = this_machine()
    names = filter(importlib.util.find_spec, ("torch", "triton", "transformers", "bitsandbytes"))
    packages = (f"{name} {version(name)}" for name in names)
    return ", ".join([*(gpu.name for gpu in machine.gpus), f"{machine.cores} {platform.machine()} cores", *packages])
