"""How close do the Triton kernels come to this card's bandwidth, and to their peers?

It checks the results first, needs no download, and writes JSON and a plot. The whole model is Llama-3.1-8B's shape
with as many layers as the card and the temporary folder hold, and at most 16.
"""

import importlib.util
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import torch

from qinfer.loaders import first_line
from qkernels import load_backend
from qkernels.checks import check_kernels

from .contenders import Qinfer, Transformers, describe_machine, in_fresh_process
from .gpu_kernels import Bench, Shapes, attention_seconds, layer_seconds, read_bandwidth
from .gpu_model import decode_speed, write_model


@dataclass(frozen=True, slots=True)
class Sizes:
    # For each model, the busiest rank's qkv, out, gate_up and down; and its query heads, KV heads and head size.
    models: dict[str, tuple[Shapes, tuple[int, int, int]]]
    token_counts: tuple[int, ...]
    contexts: tuple[tuple[int, int], ...]  # sequences, and the tokens of each
    config: dict[str, Any]
    answer_tokens: int
    cold_bytes: int
    repeats: int


def _config(hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, layers: int) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    return dict(zip(names, (hidden, mlp, heads, kv_heads, vocabulary), strict=True)) | {"num_hidden_layers": layers}


_REAL = Sizes(
    models={
        "Llama-3.1-8B": ([(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)], (32, 8, 128)),
        "Phi-3-medium / 4": ([(2048, 5120), (5120, 1280), (8960, 5120), (5120, 4480)], (10, 3, 128)),
        "Llama-3.1-70B / 6": ([(1920, 8192), (8192, 1408), (9728, 8192), (8192, 4864)], (11, 2, 128)),
    },
    token_counts=(1, 4, 16, 64, 512, 2048),
    contexts=((1, 8192), (1, 65536), (16, 8192)),
    config=_config(4096, 14336, 32, 8, 128256, 16),
    answer_tokens=128,
    cold_bytes=256 << 20,
    repeats=10,
)
_TOY = Sizes({"toy": ([(64, 128), (32, 256)], (3, 1, 16))}, (1, 16), ((1, 40),), _config(64, 64, 2, 1, 64, 1), 8, 1, 1)
# For each format: its other peer, and its target against cuBLAS up to 16 tokens.
_MATMULS = {"int4": ("PyTorch int4", 3.5), "nf4": ("bitsandbytes", 3.0), "fp8": (None, 1.8)}


@dataclass(frozen=True, slots=True)
class Row:
    work: str
    model: str
    size: str
    microseconds: float
    against: str
    ratio: float  # of speeds
    target: float | None


def _matmul_rows(bench: Bench, sizes: Sizes, arch: int, skipped: dict[str, str]) -> Iterator[Row]:
    for model, (shapes, _) in sizes.models.items():
        dense = layer_seconds(bench, "cuBLAS", shapes, sizes.token_counts)
        for kind, (peer, few_target) in _MATMULS.items():
            own, peers = layer_seconds(bench, kind, shapes, sizes.token_counts), {"cuBLAS": dense}
            try:
                if peer and peer not in skipped:
                    peers[peer] = layer_seconds(bench, peer, shapes, sizes.token_counts)
            except Exception as error:  # a peer may be missing, or not run on this card
                skipped[str(peer)] = first_line(error)
            for against, theirs in peers.items():
                for tokens, seconds in own.items():
                    few = tokens <= (1 if arch == 75 else 16)
                    target = (few_target if few else 0.9 if tokens >= 512 else None) if against == "cuBLAS" else 1.0
                    # NF4 on an H100 is bound by instructions, and a T4 has no tensor cores in Triton.
                    if (kind, arch) == ("nf4", 90) or (not few and (arch == 75 or against == "PyTorch int4")):
                        target = None
                    yield Row(
                        f"{kind} matmul", model, str(tokens), seconds * 1e6, against, theirs[tokens] / seconds, target
                    )


def _attention_rows(bench: Bench, sizes: Sizes, bandwidth: float) -> Iterator[Row]:
    for model, (_, heads) in sizes.models.items():
        for sequences, context in sizes.contexts:
            seconds, nbytes = attention_seconds(bench, "fp8", heads, sequences, context)
            plain_seconds, _ = attention_seconds(bench, "plain", heads, sequences, context)
            case = ("FP8 attention", model, f"{sequences} x {context}", seconds * 1e6)
            yield Row(*case, "bandwidth", nbytes / seconds / bandwidth, 0.8)
            yield Row(*case, "our 16-bit cache", plain_seconds / seconds, 1.6)


def _model_rows(bench: Bench, sizes: Sizes, bandwidth: float, skipped: dict[str, str]) -> Iterator[Row]:
    config = sizes.config | {"dtype": str(bench.dtype).removeprefix("torch."), "tie_word_embeddings": True}
    with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as folder:
        if bench.device.type == "cuda":
            torch.cuda.empty_cache()
            # A layer takes 0.44 GB on disk and 0.12 GB on the card. The table takes 1 GB of each.
            room = min(shutil.disk_usage(folder).free / 0.44e9 - 5, torch.cuda.mem_get_info()[0] / 0.12e9 - 35)
            config["num_hidden_layers"] = max(min(sizes.config["num_hidden_layers"], int(room)), 1)
            # The head keeps its share of the real model, which has 32 layers.
            config["vocab_size"] = sizes.config["vocab_size"] * config["num_hidden_layers"] // 32
        write_model(config, Path(folder), bench.device)
        speed, nbytes = decode_speed(Qinfer("nf4", backend="triton"), Path(folder), sizes.answer_tokens)
        case = ("NF4 decode", f"{config['num_hidden_layers']} layers", "1", 1e6 / speed)
        yield Row(*case, "bandwidth", nbytes * speed / bandwidth, 0.6)
        try:
            theirs, _ = in_fresh_process(decode_speed, Transformers(nf4=True), Path(folder), sizes.answer_tokens)
        except Exception as error:
            skipped["transformers"] = first_line(error)
        else:
            yield Row(*case, "transformers with bitsandbytes", speed / theirs, 3.0)


def _plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, kind in zip(figure.subplots(1, len(_MATMULS), sharey=True, squeeze=False)[0], _MATMULS, strict=True):
        own = [row for row in rows if (row.work, row.against) == (f"{kind} matmul", "cuBLAS")]
        for model in dict.fromkeys(row.model for row in own):
            axes.plot(
                *zip(*((int(row.size), row.ratio) for row in own if row.model == model), strict=True), "o-", label=model
            )
        targets = {int(row.size): row.target for row in own if row.target}
        axes.plot(list(targets), list(targets.values()), "k_", markersize=14, label="target")
        axes.set(xscale="log", xlabel="tokens", title=kind)
    figure.axes[0].set(ylabel="speed over 16-bit cuBLAS", ylim=(0, None))
    figure.axes[0].legend()
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path)


@click.command(help=__doc__)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="qinfer-gpu.json", show_default=True)
@click.option("--toy", is_flag=True, help="Tiny sizes, in the interpreter if there is no GPU. The times mean nothing.")
def main(out: Path, toy: bool) -> None:
    on_gpu, sizes = torch.cuda.is_available(), _TOY if toy else _REAL
    if not (on_gpu or toy):
        raise click.ClickException("PyTorch sees no GPU. `qinfer doctor` says why; --toy runs without one.")
    if not os.access(out.absolute().parent, os.W_OK):
        raise click.ClickException(f"Cannot write to {out.absolute().parent}. Give another --out.")
    if not importlib.util.find_spec("matplotlib"):
        raise click.ClickException('The plot and the peers need more packages. Run `pip install -e ".[dev]"`.')
    os.environ["TRITON_INTERPRET"] = str(int(not on_gpu))
    major, minor = torch.cuda.get_device_capability() if on_gpu else (0, 0)
    device, dtype = (
        torch.device("cuda", 0) if on_gpu else torch.device("cpu"),
        torch.bfloat16 if major >= 8 else torch.float16,
    )
    bench, rows, skipped = (
        Bench(load_backend("triton"), device, dtype, sizes.cold_bytes, sizes.repeats),
        [],
        dict[str, str](),
    )
    report: dict[str, Any] = {"machine": describe_machine(), "dtype": str(dtype), "toy": toy, "skipped": skipped}
    try:
        with torch.inference_mode():
            checks = list(check_kernels(bench.backend, device, dtype))
            report["checks"] = list(map(asdict, checks))
            if wrong := [check.name for check in checks if not check.passed]:
                raise click.ClickException(f"Wrong results: {', '.join(wrong)}. Nothing was timed. Please send {out}.")
            report["bytes_per_s"] = bandwidth = read_bandwidth(bench)
            print(f"{report['machine']}: {bandwidth / 1e9:.0f} GB/s\n")
            print("| Work | Model | Tokens | µs | Against | Ratio | Target |\n" + "|---" * 7 + "|")
            for row in itertools.chain(
                _matmul_rows(bench, sizes, 10 * major + minor, skipped),
                _attention_rows(bench, sizes, bandwidth),
                _model_rows(bench, sizes, bandwidth, skipped),
            ):
                rows.append(row)
                verdict = f"{row.target}{'' if row.ratio >= row.target else ', missed'}" if row.target else ""
                case = f"{row.work} | {row.model} | {row.size} | {row.microseconds:.0f}"
                print(f"| {case} | {row.against} | {row.ratio:.2f} | {verdict} |", flush=True)
    finally:
        # What was measured before a failure is worth sending too.
        out.write_text(json.dumps(report | {"rows": list(map(asdict, rows))}, indent=1))
    _plot(rows, report["machine"], out.with_suffix(".png"))
    for peer, reason in skipped.items():
        print(f"{peer} did not run: {reason}", file=sys.stderr)
    print(f"Wrote {out} and {out.with_suffix('.png')}", file=sys.stderr)


if __name__ == "__main__":
    main()
