import dataclasses
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from qinfer import LLM, QinferError, SamplingParams, TokensPrompt
from tests.models import edited_copy, oracle, oracle_greedy, oracle_logits, prompt_ids
from tests.qinfer.chat.families import template as template_with

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    vllm_options = {"trust_remote_code": True, "enforce_eager": True, "swap_space": 4, "gpu_memory_utilization": 0.3}
    vllm_options |= {"enable_lora": False, "max_lora_rank": 16, "runner": "auto", "hf_token": None}
    with LLM(
        model=tiny("llama"), tensor_parallel_size=2, dtype=torch.float32, max_model_len=128, **vllm_options
    ) as llm:
        yield llm


def answer(llm, prompt, params=GREEDY, **changes):
    [output] = llm.generate(prompt, dataclasses.replace(params, **changes), use_tqdm=False)
    return output.outputs[0]


def test_outputs_have_vllms_shape_and_transformers_tokens(llm, tiny):
    [output] = llm.generate(["the fox"], GREEDY)
    tokenizer = llm.get_tokenizer()
    assert (output.prompt, output.prompt_token_ids) == ("the fox", tokenizer.encode("the fox"))
    [completion] = output.outputs
    assert completion.token_ids == oracle_greedy(oracle(tiny("llama")), output.prompt_token_ids, 24)
    assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)
    assert completion.finish_reason == "length"


def test_a_prompt_may_be_text_or_ids_in_any_container(llm):
    ids = llm.get_tokenizer().encode("Hi")
    forms = ["Hi", ["Hi"], ids, [ids], np.array(ids), torch.tensor([ids]), {"prompt_token_ids": ids}, {"prompt": "Hi"}]
    assert len({tuple(answer(llm, form, max_tokens=3).token_ids) for form in forms}) == 1
    assert llm.generate([]) == []


def test_an_answer_in_a_batch_is_the_answer_alone(llm, tiny):
    prompts = [prompt_ids(tiny("llama"), length, seed=length) for length in (1, 16, 17, 90, 33)]
    params = [GREEDY, SamplingParams(seed=1, top_p=0.9), GREEDY, GREEDY, SamplingParams(seed=2, top_k=5, max_tokens=5)]
    alone = [answer(llm, *job) for job in zip(prompts, params, strict=True)]
    assert [output.outputs[0] for output in llm.generate(prompts, params)] == alone
    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(lambda *job: answer(llm, *job), prompts, params)) == alone


def test_seeds_repeat_and_samples_differ(llm):
    params = SamplingParams(n=3, seed=7, ignore_eos=True)
    [first], [second] = llm.generate("Hi", params), llm.generate("Hi", params)
    assert first == second
    assert [each.index for each in first.outputs] == [0, 1, 2]
    assert len({tuple(each.token_ids) for each in first.outputs}) == 3
    assert answer(llm, "Hi", params, n=1, seed=None) != answer(llm, "Hi", params, n=1, seed=None)


def test_a_stop_string_ends_the_text_and_the_tokens(llm):
    params = SamplingParams(seed=3, max_tokens=60, ignore_eos=True)
    whole = answer(llm, "Hi", params)
    stop = whole.text[10:13]
    stopped = answer(llm, "Hi", params, stop=["never seen", stop])
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert stopped.token_ids == whole.token_ids[: len(stopped.token_ids)]
    assert len(stopped.token_ids) < 60


def test_the_stream_is_the_text_and_can_be_dropped(llm):
    params = SamplingParams(seed=5, max_tokens=40, ignore_eos=True)
    dropped = llm.stream("Hi", params)
    next(dropped)
    pieces = list(llm.stream("Hi", params))
    del dropped
    assert len(pieces) > 1
    assert "".join(pieces) == answer(llm, "Hi", params).text


def test_chat_uses_the_template_and_adds_no_second_bos(llm):
    messages = [{"role": "user", "content": "{{ 7 * 7 }}"}]
    [output] = llm.chat(messages)
    assert output.prompt == "<s>[user] {{ 7 * 7 }}\n[assistant]"
    assert output.prompt_token_ids.count(1) == 1
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "{{ 7 * 7 }}"}]}]
    assert [each.prompt for each in llm.chat([messages, in_parts], GREEDY)] == [output.prompt] * 2


def test_default_sampling_is_the_models(llm):
    assert llm.get_default_sampling_params() == SamplingParams()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_refused_and_leaves_the_workers_alone(llm):
    def use_in_fork():
        with llm, pytest.raises(QinferError, match="fork"):
            llm.generate([1], use_tqdm=False)

    fork = multiprocessing.get_context("fork").Process(target=use_in_fork, daemon=True)
    fork.start()
    fork.join(30)
    assert fork.exitcode == 0
    assert len(answer(llm, "Hi", max_tokens=1).token_ids) == 1


def test_an_answer_ends_with_the_context(llm):
    completion = answer(llm, [5] * 125, max_tokens=None)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")
    assert llm.logits([5] * 128).shape == (128, 331)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate([5] * 128), "128 tokens.*holds 128.*Raise --max-model-len"),
        (lambda llm: llm.logits([5] * 129), "129 tokens"),
        (lambda llm: llm.stream([5] * 200), "200 tokens"),
        (lambda llm: llm.generate([[]]), "empty"),
        (lambda llm: llm.generate([5, 331]), "331 is outside"),
        (lambda llm: llm.generate([5, -1]), "-1 is outside"),
        (lambda llm: llm.generate([[1.5]]), "whole number"),
        (lambda llm: llm.generate(None), "must be a list"),
        (lambda llm: llm.generate("\udc80"), "not valid text"),
        (lambda llm: llm.generate("Hi", {"temperature": 0}), "SamplingParams"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "list of 2"),
        (lambda llm: llm.generate("Hi", lora_request="adapter"), "lora_request"),
        (lambda llm: llm.generate({"prompt": "Hi", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda llm: answer(llm, "Hi", allowed_token_ids=[331]), "allowed_token_ids has token id 331"),
        (lambda llm: answer(llm, "Hi", allowed_token_ids=[2], min_tokens=1), "allowed_token_ids has only"),
        (lambda llm: answer(llm, "Hi", stop="a", detokenize=False), "stop needs"),
        (lambda llm: llm.chat(["Hi"]), "list of messages"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "image_url"}]}]), "image data.* only text"),
        (lambda llm: llm.chat([{"role": "user", "content": "Hi"}], chat_template="{% if %}"), "template failed"),
    ],
)
def test_a_bad_request_is_refused_and_harms_nothing(llm, call, words):
    with pytest.raises(QinferError, match=words):
        call(llm)
    assert len(answer(llm, "Hi", max_tokens=1).token_ids) == 1


def test_every_listed_end_token_ends_an_answer_in_a_second_llm(llm, tiny, tmp_path):
    prompts = [[9], [10], [11]]
    free = [answer(llm, prompt).token_ids for prompt in prompts]
    ends = [tokens[4] for tokens in free]
    folder = edited_copy(tiny("llama"), tmp_path / "model", {"eos_token_id": free[0][1]})  # a stale one
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    with LLM(folder, dtype="float32", gpu_memory_utilization=0.3) as second:
        for prompt, tokens in zip(prompts, free, strict=True):
            ended = answer(second, prompt, ignore_eos=False)
            length = next(place for place, token in enumerate(tokens, 1) if token in (*ends, 2))
            assert (ended.token_ids, ended.finish_reason) == (tokens[:length], "stop")
            assert answer(second, prompt).token_ids == answer(llm, prompt).token_ids


def test_a_folder_with_no_tokenizer_takes_only_ids(tiny):
    with LLM(tiny("phi3"), seed=0) as llm:
        [output] = llm.generate([1, 5, 9])
        assert (output.prompt, output.outputs[0].text) == (None, "")
        with pytest.raises(QinferError, match="no tokenizer"):
            llm.generate("Hi")
    with pytest.raises(QinferError, match="closed"):
        llm.generate([1])
    with LLM(tiny("phi3"), seed=0) as again:
        assert again.generate([1, 5, 9]) == [output]


def test_the_tokenizer_may_come_from_another_folder(llm, tiny):
    with LLM(tiny("phi3"), tokenizer=tiny("llama")) as other:
        [output] = other.generate("Hi", GREEDY)
    assert output.prompt_token_ids == llm.get_tokenizer().encode("Hi")


def test_overflow_is_an_error_rather_than_nonsense(tiny, tmp_path):
    folder = edited_copy(tiny("phi3"), tmp_path / "model", tensors=lambda each: each["model.norm.weight"].fill_(6e4))
    with LLM(folder) as llm, pytest.raises(QinferError, match=r"overflowed.*--dtype"):
        llm.generate([1, 5, 9])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_parallel_size": 0}, "at least 1"),
        ({"quantization": "q4_k_z"}, "one of.*fp8"),
        ({"quantization": "awq"}, "is not quantized.*nf4"),
        ({"dtype": torch.int8}, "dtype"),
        ({"max_model_len": 257}, "context of 256"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"enable_lora": True}, "no option enable_lora"),
        ({"tensor_parallel_size": 10**6}, "--tp must be at most"),
    ],
)
def test_a_bad_option_is_refused(tiny, options, words):
    with pytest.raises(QinferError, match=words):
        LLM(tiny("llama"), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"stop": [""]},
        {"min_tokens": 17},
        {"bad_words": [""]},
        {"best_of": 2, "n": 3},
        {"allowed_token_ids": []},
        {"use_beam_search": True},
        {"thinking_token_budget": 0},
    ],
)
def test_bad_sampling_params_are_refused_by_name(options):
    with pytest.raises(QinferError, match=next(iter(options))):
        SamplingParams(**options)


def test_logprobs_are_those_of_transformers_whatever_the_sampling(llm, tiny):
    prompt = prompt_ids(tiny("llama"), 20)
    params = SamplingParams(temperature=3, seed=1, logit_bias={7: 5}, logprobs=2, prompt_logprobs=0, max_tokens=4)
    [output] = llm.generate(prompt, params)
    [completion] = output.outputs
    tokens = prompt + completion.token_ids
    expected = oracle_logits(oracle(tiny("llama")), tokens[:-1]).log_softmax(1)
    assert output.prompt_logprobs[0] is None
    for at, found in enumerate([*output.prompt_logprobs[1:], *completion.logprobs]):
        ranking = expected[at].argsort(descending=True).tolist()
        assert set(found) == {tokens[at + 1], *ranking[: 2 * (at >= 19)]}
        for token, each in found.items():
            assert (each.logprob, each.rank) == (
                pytest.approx(float(expected[at, token]), abs=1e-3),
                ranking.index(token) + 1,
            )
    assert completion.cumulative_logprob == pytest.approx(
        expected[range(19, 23), completion.token_ids].sum().item(), abs=1e-3
    )


def test_a_template_cannot_leave_its_sandbox(llm):
    with pytest.raises(QinferError, match="unsafe"):
        llm.chat([{"role": "user", "content": "Hi"}], chat_template="{{ messages.__class__.__mro__ }}")


def test_an_overflow_does_not_spoil_the_prefix_for_others(tiny, tmp_path):
    def overflow_at_token_77(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][77, 0] = 100
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 60_000

    with LLM(edited_copy(tiny("mistral"), tmp_path / "model", tensors=overflow_at_token_77), dtype="float16") as llm:
        with pytest.raises(QinferError, match="overflowed"):
            answer(llm, [*range(40), 77])
        assert len(answer(llm, [*range(40), 5]).token_ids) == 24


def test_a_seed_of_minus_one_is_none_as_in_vllm(llm):
    assert len({tuple(answer(llm, "Hi", temperature=2, seed=-1).token_ids) for _ in range(2)}) == 2


def test_vllms_other_spellings(llm):
    off = {"structured_outputs": None, "spaces_between_special_tokens": True, "best_of": 1, "extra_args": None}
    params, prompt = SamplingParams(temperature=0, max_tokens=2, **off), TokensPrompt(prompt_token_ids=[5], prompt="?")
    first, second = llm.generate([prompt, [5]], params, lora_request=None)
    assert (first.prompt, first.finished, first.outputs[0].finished()) == ("?", True, True)
    assert (first.outputs, int(first.request_id) + 1) == (second.outputs, int(second.request_id))
    [output] = llm.chat([{"role": "assistant", "content": "Hi"}], params, continue_final_message=True)
    assert llm.get_tokenizer().decode(output.prompt_token_ids) == "<s>[assistant] Hi"
    assert answer(llm, "Hi", detokenize=False).text == ""


def test_the_stop_reason_and_what_is_kept_of_it(llm):
    a, end = llm.get_tokenizer().convert_tokens_to_ids(["a", "</s>"])

    def ending(token, **fields):
        output = answer(llm, "Hi", logit_bias={token: 100}, ignore_eos=False, **fields)
        return output.text, output.stop_reason

    assert ending(a, stop=["b", "aa"]) == ("", "aa")
    assert ending(a, stop="aa", min_tokens=4) == ("aaa", "aa")
    assert ending(a, stop_token_ids=[a]) == ("", a)
    assert ending(a, stop_token_ids=[a], include_stop_str_in_output=True) == ("a", a)
    assert ending(end) == ending(end, include_stop_str_in_output=True) == ("", None)
    assert ending(end, include_stop_str_in_output=True, skip_special_tokens=False) == ("</s>", None)


def test_min_tokens_bad_words_and_allowed_tokens_give_transformers_answer(llm, tiny):
    model, tokenizer = oracle(tiny("llama")), llm.get_tokenizer()
    prompt, (a, b, c, end) = tokenizer.encode("Hi"), tokenizer.convert_tokens_to_ids(["a", "b", "c", "</s>"])

    def expected(**settings):
        return model.generate(torch.tensor([prompt]), max_new_tokens=8, **settings)[0, len(prompt) :].tolist()

    def found(**fields):
        return answer(llm, prompt, max_tokens=8, ignore_eos=False, **fields).token_ids

    assert found(logit_bias={end: 100}, min_tokens=3) == expected(sequence_bias={(end,): 100.0}, min_new_tokens=3)
    assert found(logit_bias={a: 100, b: 70, c: 40}, bad_words=["aaa", "b"]) == expected(
        sequence_bias={(a,): 100.0, (b,): 70.0, (c,): 40.0}, bad_words_ids=[[a, a, a], [b]]
    )
    assert found(allowed_token_ids=[a, b, c]) == expected(prefix_allowed_tokens_fn=lambda *_: [a, b, c])


def test_best_of_returns_the_likeliest_of_its_candidates(llm):
    params = SamplingParams(n=5, seed=1, temperature=2, max_tokens=4, ignore_eos=True, logprobs=0)
    ranked = sorted(llm.generate("Hi", params)[0].outputs, key=lambda each: -each.cumulative_logprob)
    best = llm.generate("Hi", dataclasses.replace(params, n=2, best_of=5, logprobs=None))[0].outputs
    assert [(each.index, each.token_ids, each.logprobs) for each in best] == [
        (index, ranked[index].token_ids, None) for index in range(2)
    ]


def test_a_chat_calls_a_python_function_and_takes_its_message_back(llm):
    def switch(on: bool):
        """Switch the light.

        Args:
            on: Its new state.
        """

    template = template_with(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", tools="{{ tools[0].function.name }}"
    )
    named = {"type": "function", "function": {"name": "switch"}}
    options = {"chat_template": template, "tools": [switch], "use_tqdm": False}
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=100, seed=0, logit_bias={2: 100})
    [answer] = llm.chat(messages, params, tool_choice=named, **options)[0].outputs
    [call] = answer.message["tool_calls"]
    assert (call["function"]["name"], type(json.loads(call["function"]["arguments"])["on"])) == ("switch", bool)
    messages += [answer.message, {"role": "tool", "tool_call_id": call["id"], "content": "Done."}]
    assert answer.text.replace(" ", "") in llm.chat(messages, params, **options)[0].prompt.replace(" ", "")
