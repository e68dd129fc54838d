"""The drafts of small models and of prediction heads, against transformers."""

from unittest import mock

import pytest
import torch

from qinfer.planning.hardware import Gpu
from qinfer.planning.placement import RankDevice
from tests.adapters import write_adapter
from tests.models import edited_copy, oracle, oracle_logits, prompt_ids
from tests.prediction_heads import with_head
from tests.pretend_gpu import CARD, pretend_gpu
from tests.steppers import cheap_rows, drafting_stepper, ids_of, job_of, run_jobs  # noqa: F401

TWO_BY_TWO = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
SLOW = {"marks": pytest.mark.slow}
ON_A_GPU = {
    "marks": [
        pytest.mark.slow,
        pytest.mark.gpu,
        pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    ]
}


def is_greedy(model, before, tokens):
    return oracle_logits(model, before + tokens)[len(before) - 1 : -1].argmax(1).tolist() == tokens


def two_turns(stepper, folder):
    """Return the steps. One prompt takes two of them, and its second turn starts from the prefix cache."""
    prompts = [prompt_ids(folder, length, length) for length in (5, 45, 11)]
    jobs = [job_of(at, prompt, temperature=0, max_tokens=22) for at, prompt in enumerate(prompts)]
    answers, steps = run_jobs(stepper, jobs)
    prompts.append([*jobs[1].sequence.tokens, 3])
    [again], more = run_jobs(stepper, [job_of(3, prompts[-1], temperature=0, max_tokens=8)])
    model = oracle(folder)
    assert all(is_greedy(model, *each) for each in zip(prompts, ids_of([*answers, again]), strict=True))
    assert (again[0].reused_tokens, stepper.scheduler.occupancy.held_pages) == (64, 0)
    return steps + more


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", {}),
        pytest.param("gemma3", TWO_BY_TWO, **SLOW),
        pytest.param("deepseek_v3", {}, **SLOW),
        pytest.param("qwen3_5", {"backend": "triton"}, **ON_A_GPU),
    ],
    ids=str,
)
def test_a_draft_model_proposes_its_own_greedy_tokens(tiny, tmp_path, name, options):
    def disturb(tensors):
        for tensor in (tensor for key, tensor in tensors.items() if key.endswith("down_proj.weight")):
            tensor[::32] = 0

    draft = edited_copy(tiny(name), tmp_path / "draft", tensors=disturb)
    with drafting_stepper(tiny(name), draft=draft, **options) as (stepper, made):
        steps = two_turns(stepper, tiny(name))
    model = oracle(draft)
    assert all(is_greedy(model, *each) for each in made)
    assert 10 < sum(step.accepted for step in steps) < sum(step.drafted for step in steps)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", TWO_BY_TWO),
        pytest.param("deepseek_v3", {}, **SLOW),
        pytest.param("qwen3_5_moe", {"cpu_offload_gb": 1}, **SLOW),
        pytest.param("qwen3_5_moe", {"cpu_experts": "all", "backend": "torch"}, **SLOW),
        pytest.param("glm4_moe", {"tensor_parallel_size": 3}, **SLOW),
        pytest.param("glm4_moe_lite", {"backend": "torch"}, **SLOW),
        pytest.param("qwen3_5_moe", {"backend": "triton"}, **ON_A_GPU),
    ],
    ids=str,
)
def test_a_prediction_head_proposes_what_its_reference_does(tiny, tmp_path, name, options):
    def favour_two_tokens(tensors):
        """Then even a random head is often right."""
        head = next(tensor for key, tensor in tensors.items() if key.endswith("lm_head.weight"))
        head[0], head[1] = 5 * head[0], -5 * head[0]

    source = edited_copy(tiny(name), tmp_path / "source", tensors=favour_two_tokens)
    folder, head = with_head(source, tmp_path / "model")
    with drafting_stepper(folder, draft="mtp", **options) as (stepper, made):
        steps = two_turns(stepper, source)
    assert [draft for _, draft in made] == [head.draft(before, len(draft)) for before, draft in made]
    assert 5 < sum(step.accepted for step in steps) < sum(step.drafted for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "mtp"])
def test_an_adapter_changes_the_answer_and_keeps_the_draft(tiny, tmp_path, kind):
    base, (folder, _) = tiny("glm4_moe"), with_head(tiny("glm4_moe"), tmp_path / "model")
    adapted, prompt = write_adapter(base, tmp_path / "lora", target_modules=["q_proj", "o_proj"]), prompt_ids(base, 9)
    with drafting_stepper(folder, draft="mtp" if kind == "mtp" else base, lora=tmp_path / "lora") as (stepper, made):
        [answer] = ids_of(run_jobs(stepper, [job_of(0, prompt, temperature=0, max_tokens=16)])[0])
    model = oracle(base)
    assert (is_greedy(adapted, prompt, answer), is_greedy(model, prompt, answer)) == (True, False)
    assert (stepper._drafter.follows_steps, bool(made)) == (True, True)
    assert kind == "mtp" or all(is_greedy(model, *each) for each in made)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("kind", ["model", "mtp"])
def test_drafts_keep_the_hosts_tensors_and_a_cards_apart(tiny, tmp_path, kind, backend):
    pytest.importorskip(backend)
    folder, head = with_head(tiny("qwen3_5"), tmp_path / "model")
    prompt, card = prompt_ids(folder, 7), RankDevice(0, CARD, Gpu("card", 1, (8, 6)), 1)
    draft = "mtp" if kind == "mtp" else folder
    with (
        mock.patch("torch.cuda.Event"),
        mock.patch("qinfer.worker.rank_models.warm_up"),
        pretend_gpu(),
        drafting_stepper(folder, backend, card, draft=draft) as (stepper, made),
    ):
        [answer], _ = run_jobs(stepper, [job_of(0, prompt, temperature=0, max_tokens=5)])
    model, (before, first) = oracle(tiny("qwen3_5")), made[0]
    assert is_greedy(model, prompt, *ids_of([answer]))
    assert first == head.draft(before, 3) if kind == "mtp" else is_greedy(model, before, first)


@pytest.mark.slow
def test_lookup_and_steps_launched_ahead_keep_the_hosts_tensors_and_a_cards_apart(tiny):
    folder, card = tiny("qwen3_5"), RankDevice(0, CARD, Gpu("card", 1, (8, 6)), 1)
    prompt, settings = prompt_ids(folder, 7), [{}, {"allowed_token_ids": [7]}]
    with (
        mock.patch("torch.cuda.Event"),
        mock.patch("qinfer.worker.rank_models.warm_up"),
        pretend_gpu(),
        drafting_stepper(folder, "torch", card) as (stepper, made),
        mock.patch.object(stepper._runner, "launch", wraps=stepper._runner.launch) as launch,
    ):
        stepper._overlaps = True  # a pretended card has no graphs
        jobs = [job_of(at, prompt, temperature=0, max_tokens=10, **own) for at, own in enumerate(settings)]
        free, repeated = ids_of(run_jobs(stepper, jobs)[0])
    assert (is_greedy(oracle(folder), prompt, free), repeated) == (True, [7] * 10)
    assert (bool(made), any("token_ids" in call.kwargs for call in launch.call_args_list)) == (True, True)
