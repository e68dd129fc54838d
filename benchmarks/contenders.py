"""qinfer and its peer behind one interface. Each is measured in a fresh process."""

import importlib.util
import multiprocessing
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from qinfer.engine import Engine
from qinfer.hardware import this_machine
from qinfer.options import parse_options
from qinfer.preparation import prepared
from qinfer.sampling_params import SamplingParams

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Loaded:
    generate: Callable[[list[int], int], None]  # greedily, exactly this many tokens
    weight_bytes: list[int]  # of each rank


@dataclass(frozen=True, slots=True)
class Qinfer:
    quant: str
    ranks: int = 1
    backend: str = "auto"

    @property
    def label(self) -> str:
        return f"qinfer --quant {self.quant} --tp {self.ranks}"

    def import_libraries(self) -> None:
        """The caller's are imported already. The workers import theirs as a part of loading."""

    @contextmanager
    def load(self, folder: Path, context: int) -> Iterator[Loaded]:
        def generate(prompt: list[int], tokens: int) -> None:
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            list(engine.generate(engine.prepare(prompt, params)))

        options = parse_options(folder, quantization=self.quant, tensor_parallel_size=self.ranks, backend=self.backend)
        with prepared(options) as setup, closing(Engine(setup)) as engine:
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

        def generate(prompt: list[int], tokens: int) -> None:
            ids = torch.tensor([prompt], device=model.device)
            model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False).tolist()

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


Contender = Qinfer | Transformers


def contenders(ranks: int) -> list[Contender]:
    """The peer comes first."""
    ours = [Qinfer(quant, count) for quant in ("nf4", "fp8", "none") for count in sorted({1, ranks})]
    return [Transformers(nf4=True), Transformers(nf4=False), *ours]


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def describe_machine() -> str:
    machine = this_machine()
    names = filter(importlib.util.find_spec, ("torch", "triton", "transformers", "bitsandbytes"))
    packages = (f"{name} {version(name)}" for name in names)
    return ", ".join([*(gpu.name for gpu in machine.gpus), f"{machine.cores} {platform.machine()} cores", *packages])
