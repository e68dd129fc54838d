import importlib.util
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import asdict
from functools import partial

import click
import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu
from benchmarks.gpu_baseline import Llama, sample_top_p
from benchmarks.gpu_bench import Bench, Timing
from benchmarks.gpu_cases import Case
from benchmarks.gpu_report import Report
from benchmarks.gpu_worker import JobError, Worker, run_side_by_side
from qinfer.planning.hardware import Machine
from tests.models import SMALL, oracle, oracle_logits, prompt_ids, relative_error, write_model
from tests.processes import ROOT
from tests.qinfer.planning.measured_links import CARDS, COPY_ENGINE, THROUGH_HOST, isolate

CPU = torch.device("cpu")
# They raise, and do not. Neither needs an import in the worker.
SPOILED, TIDY = partial(int, "spoiled"), int


class InThisProcess(Worker):
    def run(self, job):
        return job()


@pytest.mark.parametrize("as_command", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_runs_from_end_to_end_at_toy_sizes(tmp_path, monkeypatch, as_command):
    arguments = ["--toy", "--out", str(tmp_path / "card.json")]
    if as_command:
        done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *arguments], cwd=ROOT, capture_output=True)
        assert done.returncode == 0, done.stderr[-3000:]
    else:
        # Workers and checks have tests of their own, and bitsandbytes would take a new process.
        monkeypatch.setattr(gpu, "Worker", InThisProcess)
        monkeypatch.setattr(gpu, "run_checks", lambda bench: [])
        monkeypatch.setitem(sys.modules, "bitsandbytes", None)
        gpu.main(arguments, standalone_mode=False)
    report = json.loads((tmp_path / "card.json").read_text())
    assert report["is_complete"]
    with_bitsandbytes = {"bitsandbytes", "transformers with bitsandbytes"}
    assert set(report["skipped"]) == (
        set() if as_command and importlib.util.find_spec("bitsandbytes") else with_bitsandbytes
    )
    assert {row["work"]: set(row["ratios"]) - with_bitsandbytes for row in report["rows"]} == {
        "int4 matmul": {"bandwidth", "cuBLAS", "PyTorch int4"},
        **{f"{kind} matmul": {"bandwidth", "cuBLAS"} for kind in ("nf4", "fp8", "grid3", "grid6")},
        **{f"{kind} matmul": {"bandwidth", "cuBLAS"} for kind in ("mxfp4", "affine4_nested", "sym6_nested")},
        "rotated gate": {"bandwidth", "our plain gate"},
        **{f"{kind} attention": {"bandwidth", "SDPA", "our 16-bit cache"} for kind in ("FP8", "int8", "int6", "int4")},
        **{work: {"bandwidth", "SDPA"} for work in ("prefill attention", "latent attention", "latent prefill")},
        "delta rule": {"bandwidth"},
        "experts on the CPU": {"bandwidth", "the CPU alone"},
        "experts sent to the card": {"bandwidth", "the copy alone", "the CPU", "resident experts"},
        **{f"{kind} sampling": {"bandwidth", "PyTorch"} for kind in ("greedy", "top-p")},
        **{f"{k} {work}": {"bandwidth", "PyTorch"} for k in ("int4", "nf4") for work in ("decoding step", "prefill")},
        "nf4 step with a draft": {"bandwidth", "our step of one token"},
        "nf4 token, end to end": {"bandwidth", *["ours without overlap"] * torch.cuda.is_available()},
    }
    if importlib.util.find_spec("matplotlib"):
        assert (tmp_path / "card.png").read_bytes().startswith(b"\x89PNG")


def test_each_row_is_saved_as_it_is_made_and_a_failure_loses_no_other(tmp_path, monkeypatch, capsys):
    out, saved = tmp_path / "card.json", []

    class Watched(Worker):
        def run(self, job):
            saved.append(json.loads(out.read_text()))
            try:
                return job()
            except ZeroDivisionError as error:
                raise JobError(error) from None

    monkeypatch.setattr(gpu, "Worker", Watched)
    monkeypatch.setattr(gpu, "run_checks", lambda bench: [])
    monkeypatch.setattr(gpu, "read_bandwidth", lambda bench: 100.0)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    peers = {"slow": lambda: 6.0, "broken": lambda: 1 / 0}
    cases = [
        Case("first", "toy", "1", lambda bench: bench.compared(2.0, 100, peers), {"slow": 3.5, "broken": 1}),
        Case("second", "toy", "1", lambda bench: 1 / 0),
        Case("third", "toy", "1", lambda bench: Timing(1.0, 100, {}, {})),
    ]
    gpu._measure(cases, Bench(CPU, torch.float16, 1, 1), report := Report("machine", "float16", toy=True), out)
    assert [(len(each["rows"]), len(each["failures"])) for each in saved[2:]] == [(0, 0), (1, 0), (1, 1)]
    assert not saved[-1]["is_complete"]
    assert [row["ratios"] for row in json.loads(out.read_text())["rows"]] == [
        {"bandwidth": 0.5, "slow": 3.0},
        {"bandwidth": 1.0},
    ]
    with pytest.raises(click.ClickException, match=r"1 measurement\(s\) failed"):
        gpu._conclude(report, out)
    printed = capsys.readouterr()
    assert "slow 3.00 (misses 3.5)" in printed.out
    assert ("broken did not run" in printed.err, "needs matplotlib" in printed.err) == (True, True)


def test_with_two_cards_the_sums_are_reported_and_nothing_is_stored(tmp_path, monkeypatch, capsys):
    def time_way(placement, way):
        if "both ends" in way:
            raise TimeoutError("no answer")
        return COPY_ENGINE if "copy" in way else THROUGH_HOST

    isolate(monkeypatch, tmp_path)
    monkeypatch.setattr(gpu, "this_machine", lambda: Machine(CARDS))
    monkeypatch.setattr(gpu, "time_way", time_way)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *pair: False)
    gpu._measure_sums(Report("machine", "float16", toy=False), out := tmp_path / "card.json")
    report = json.loads(out.read_text())
    assert report["sums"] == {"NCCL's default": asdict(THROUGH_HOST), "copy engine at the sender": asdict(COPY_ENGINE)}
    assert (report["failures"], list(report["skipped"].values()), list(tmp_path.iterdir())) == (
        {},
        ["no answer"],
        [out],
    )
    assert "| NCCL's default | 39 µs for one token and 1.9 GB/s for a prompt |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "tidy", "words", "is_replaced"),
    [
        (partial(int, "x"), TIDY, "(?s)Traceback.*ValueError", False),
        (partial(int, "x"), SPOILED, "ValueError", True),
        (partial(os._exit, 3), TIDY, "status 3", True),
        (partial(time.sleep, 600), TIDY, "did not finish", True),
    ],
)
def test_a_worker_goes_on_after_an_error_a_crash_or_a_hang(job, tidy, words, is_replaced):
    with closing(Worker(tidy, limit_s=60)) as worker:
        first = worker.run(os.getpid)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worker, "_limit_s", 0.1 if "finish" in words else 60)
            with pytest.raises(JobError, match=words):
                worker.run(job)
        assert (worker.run(os.getpid) != first) == is_replaced


def test_jobs_side_by_side_are_all_done_although_one_fails(tmp_path):
    jobs = [partial(int, "x"), *(partial(os.mkdir, tmp_path / name) for name in "abc")]
    run_side_by_side(jobs, [Worker(TIDY, limit_s=60) for _ in range(2)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


def test_the_baseline_does_all_the_work_of_a_llama(tmp_path):
    write_model(("llama", torch.float32, SMALL | {"tie_word_embeddings": True}), tmp_path)
    prompts, llama, model = [prompt_ids(tmp_path, 9, seed) for seed in range(2)], Llama(tmp_path, CPU), oracle(tmp_path)
    expected, token_ids = torch.stack([oracle_logits(model, each) for each in prompts]), torch.tensor(prompts)
    cache = llama.random_cache(2, 9)
    assert relative_error(llama.last_logits(token_ids[:, :8], cache, 0), expected[:, 7]) < 1e-4
    assert relative_error(llama.last_logits(token_ids[:, 8:], cache, 8), expected[:, 8]) < 1e-4


def test_the_baseline_draws_from_the_nucleus():
    torch.manual_seed(0)
    tokens = sample_top_p(torch.tensor([0.1, 0.6, 0.3]).log().tile(4000, 1), temperature=1, top_p=0.8)
    assert (tokens.bincount() / 4000).tolist() == pytest.approx([0, 2 / 3, 1 / 3], abs=0.03)
