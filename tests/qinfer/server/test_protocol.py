"""OpenAI's own client against a real server on two ranks. The answers are held against transformers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import Completion

from tests.models import byte_level_tokenizer, oracle, oracle_greedy, oracle_logits, prompt_ids
from tests.processes import eventually
from tests.qinfer.server.servers import serving

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

KEY = "sk-secret"
HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": "Hi", "max_tokens": 250, "ignore_eos": True, "n": 8}
tokenizer = byte_level_tokenizer()


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--tp 2 --dtype float32 --served-model-name tiny small --max-num-seqs 6 --max-num-batched-tokens 48"
    with serving(
        tiny("llama"), *flags.split(), "--max-queued-seqs", 40, "--api-key", "sk-other", KEY, key=KEY
    ) as server:
        yield server


@pytest.fixture(scope="module")
def model(tiny):
    return oracle(tiny("llama"))


def chat(server, messages=HI, **options):
    return server.client.chat.completions.create(model="tiny", messages=messages, **{"temperature": 0} | options)


def complete(server, prompt, **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0} | options)


def lenient(server, prompt, **options):
    """The specification has no null for the first echoed token or for an open stream, though OpenAI sends it."""
    client = openai.OpenAI(base_url=server.client.base_url, api_key=KEY, max_retries=0)
    with client:
        result = client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0} | options)
        return result if isinstance(result, Completion) else list(result)


def greedy_text(model, ids, count):
    before = tokenizer.decode(ids, skip_special_tokens=True)
    return tokenizer.decode(ids + oracle_greedy(model, ids, count), skip_special_tokens=True).removeprefix(before)


def test_a_chat_is_transformers_answer_to_the_template(server, model):
    ids = tokenizer.encode("<s>[system] Be\nbrief\n[user] Hi\n[assistant]", add_special_tokens=False)
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    reply = chat(server, [{"role": "developer", "content": parts}, *HI], max_completion_tokens=9, max_tokens=2)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", greedy_text(model, ids, 9))
    assert (choice.finish_reason, reply.model) == ("length", "tiny")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        len(ids),
        9,
        len(ids) + 9,
    )


def test_a_prompt_is_text_or_ids_or_a_list_of_either(server, model):
    ids = [tokenizer.encode(text) for text in ("the fox", "dog")]
    expected = [greedy_text(model, each, 16) for each in ids]
    for prompt in ("the fox", ids[0]):
        assert [choice.text for choice in complete(server, prompt).choices] == expected[:1]
    for prompt in (["the fox", "dog"], ids):
        reply = complete(server, prompt, n=2)
        assert [(each.index, each.text) for each in reply.choices] == list(
            enumerate(sorted(expected * 2, key=expected.index))
        )
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 64)


def test_a_stream_is_the_whole_answer_with_its_logprobs_and_usage(server):
    options = {"temperature": 1.5, "seed": 3, "n": 3, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **options)
    *chunks, last = chat(server, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [entry.bytes for each in own[1:] for entry in each.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
        text = b"".join(bytes(each) for each in streamed if bytes(each) not in (b"<s>", b"</s>", b"<pad>"))
        assert text.decode(errors="replace") == choice.message.content


def test_a_character_and_a_stop_string_may_span_tokens(server):
    """The model can say only an "a" and the two bytes of a "£", in any order."""
    allowed = dict.fromkeys(tokenizer.encode("a£", add_special_tokens=False), 100)
    options = {"max_tokens": 150, "temperature": 5, "seed": 1, "logit_bias": allowed}
    whole = complete(server, "Hi", **options).choices[0].text
    assert (len(allowed), "£" in whole[:30]) == (3, True)
    assert "".join(chunk.choices[0].text for chunk in lenient(server, "Hi", **options, stream=True)) == whole

    stop = whole[whole.rindex("£") - 4 :][:5]
    for chunks in (
        [complete(server, "Hi", **options, stop=stop)],
        lenient(server, "Hi", **options, stop=[stop], stream=True),
    ):
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.partition(stop)[0]
        assert chunks[-1].choices[0].finish_reason == "stop"


def test_an_end_token_stops_the_answer_and_is_counted(server):
    reply = chat(server, logit_bias={tokenizer.eos_token_id: 100})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        "",
        "stop",
        1,
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_the_evaluation_harness_needs(server, model, tiny, max_tokens):
    ids = [token % 280 for token in prompt_ids(tiny("llama"), 200)]
    complete(server, ids, max_tokens=1)  # so that its pages are in the cache
    [choice] = lenient(server, [ids], echo=True, logprobs=3, max_tokens=max_tokens).choices
    expected = oracle_logits(model, ids).log_softmax(1)
    scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert (scores[0], tops[0], len(scores), choice.finish_reason) == (None, None, 200 + max_tokens, "length")
    torch.testing.assert_close(torch.tensor(scores[1:200]), expected[range(199), ids[1:]], atol=1e-3, rtol=0)
    likeliest = torch.tensor([sorted(each.values(), reverse=True)[:3] for each in tops[1:]])
    torch.testing.assert_close(likeliest, expected[: 199 + max_tokens].topk(3).values, atol=1e-3, rtol=0)


def test_offsets_point_into_the_text_streamed_or_not(server):
    options = {"echo": True, "logprobs": 0, "max_tokens": 3, "logit_bias": {tokenizer.encode("the")[-1]: 100}}
    [choice] = lenient(server, "a€ fox", **options).choices
    assert choice.text == "a€ foxthethethe"
    assert list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[:5] == [
        ("<s>", 0),
        ("a", 0),
        ("bytes:\\xe2", 1),
        ("bytes:\\x82", 1),
        ("bytes:\\xac", 1),
    ]
    assert choice.logprobs.text_offset[-3:] == [6, 9, 12]
    chunks = [chunk.choices[0] for chunk in lenient(server, "a€ fox", **options, stream=True)]
    assert "".join(each.text for each in chunks) == choice.text
    assert [offset for each in chunks for offset in each.logprobs.text_offset] == choice.logprobs.text_offset


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}])
def test_sampling_settings_take_effect(server, narrowing):
    greedy = complete(server, "Hi").choices[0].text
    assert complete(server, "Hi", temperature=2, seed=0).choices[0].text != greedy
    assert complete(server, "Hi", temperature=2, seed=0, extra_body=narrowing).choices[0].text == greedy


def test_an_answer_in_a_batch_is_the_answer_alone(server, tiny):
    jobs = [
        {"prompt": prompt_ids(tiny("llama"), 40) + prompt_ids(tiny("llama"), 1 + 17 * seed, seed), "seed": seed}
        | {"temperature": seed % 2, "frequency_penalty": 0.5, "max_tokens": 12}
        for seed in range(10)
    ]
    with ThreadPoolExecutor(10) as threads:
        batched = list(threads.map(lambda job: complete(server, **job).choices[0].text, jobs))
    assert batched == [complete(server, **job).choices[0].text for job in jobs]


def test_the_next_turn_of_a_chat_finds_its_history_in_the_cache(server, model):
    history = [{"role": "user", "content": "1234567890" * 8}]
    first = chat(server, history, max_tokens=1)
    history += [{"role": "assistant", "content": "Yes"}, *HI]
    second = chat(server, history, max_tokens=5)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens // 16 * 16
    ids = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
    assert second.choices[0].message.content == greedy_text(model, ids, 5)


def test_a_message_is_only_data(server):
    content = "{{ 7 * 7 }} {% raise %}</s><s>"
    _, reply = server.ask("/tokenize", {"messages": [{"role": "user", "content": content}]})
    assert [token for token in reply["tokens"] if token < 3] == [tokenizer.bos_token_id]
    assert server.ask("/detokenize", {"tokens": reply["tokens"]})[1] == {"prompt": f"<s>[user] {content}\n[assistant]"}


def test_models_tokens_and_metrics(server):
    assert [each.id for each in server.client.models.list()] == ["tiny", server.client.models.retrieve("small").id]
    assert server.ask("/v1/completions", {"model": "small", "prompt": "Hi", "max_tokens": 1})[1]["model"] == "tiny"
    _, reply = server.ask("/tokenize", {"model": "tiny", "prompt": "the fox"})
    assert (reply["tokens"], reply["max_model_len"]) == (tokenizer.encode("the fox"), 256)

    names = ("generation_tokens_total", "time_to_first_token_seconds_count", "time_between_tokens_seconds_count")
    before = list(map(server.metric, names))
    complete(server, "Hi", max_tokens=5, n=2)
    assert [server.metric(name) - then for name, then in zip(names, before, strict=True)] == [10, 2, 8]
    assert server.metric("generation_tokens_per_second") >= 1


def test_the_metrics_count_drafts(server):
    complete(server, "Hi", max_tokens=30, extra_body={"allowed_token_ids": [70]})
    drafted, accepted = map(server.metric, ("drafted_tokens_total", "accepted_draft_tokens_total"))
    assert accepted >= 10
    assert server.metric("draft_acceptance_ratio") == accepted / drafted


def test_parameters_that_are_switched_off_or_harmless_are_accepted(server):
    idle = {
        "user": "me",
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "top_a": 0,
        "tfs": 1.0,
    }
    idle |= {"stop": None, "logit_bias": None, "mirostat_tau": 5, "best_of": 1, "grammar": ""}
    assert complete(server, "Hi", max_tokens=2.0, logprobs=False).usage.completion_tokens == 2
    assert (
        chat(server, [HI[0] | {"type": "text"}], max_tokens=3, extra_body=idle).choices
        == chat(server, max_tokens=3).choices
    )


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        *(
            ("chat/completions", {"messages": HI, name: value}, name)
            for name, value in {
                "tools": [{"type": "function", "function": {"name": "f"}}],
                "response_format": {"type": "json_schema"},
                "functions": [{"name": "f"}],
                "chat_template": "{{ 1 }}",
                "chat_template_kwargs": {"chat_template": "{{ 1 }}"},
                "typical_p": 1.5,
                "tfs": 0.5,
                "do_sample": False,
                "thinking_token_budget": 0,
                "structured_outputs": {"json": {}, "regex": "a"},
                "min_tokens": -1,
                "bad_words": ["x"] * 257,
                "allowed_token_ids": [331],
                "top_logprobs": 2,
                "n": 129,
                "temperature": -1,
                "top_p": 10**400,
                "max_tokens": 0,
                "stream": "yes",
                "logit_bias": {"331": 1},
                "stop": ["x"] * 65,
            }.items()
        ),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [HI[0] | {"tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        ("chat/completions", {"messages": [HI[0] | {"prefix": True}]}, "messages[0].prefix"),
        ("completions", {"prompt": "Hi", "metadata": [[]] * 300_000}, None),
        ("chat/completions", {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": "x" * 300}]}, "messages"),
        *(
            ("completions", {"prompt": prompt}, "prompt")
            for prompt in (None, [], [331], [-1], [1.5], [[True]], [1] * 256, "x" * 10**6)
        ),
        ("completions", {"prompt": "Hi", "suffix": "!"}, "suffix"),
        ("completions", {"prompt": "Hi", "best_of": 3, "stream": True}, "best_of"),
        ("completions", {"prompt": "Hi", "logit_bias": {"the": 1}}, "logit_bias"),
        ("completions", {"prompt": "Hi", "n": 41}, "n"),
        ("completions", '{"prompt": "Hi", "temperature": NaN}', "temperature"),
        *(("completions", body, None) for body in ("{", "[]", b"\xff", "[" * 10**5, '{"a":' * 40 + "1" + "}" * 40)),
    ],
    ids=lambda value: str(value)[-30:].encode(errors="replace").decode(),
)
def test_a_bad_request_is_a_400_that_names_the_parameter(server, path, body, param):
    status, reply = server.ask(f"/v1/{path}", body)
    assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param), reply
    assert set(reply["error"]) == {"message", "type", "param", "code"}


def test_other_refusals_have_the_same_shape(server):
    with pytest.raises(openai.NotFoundError, match="has the model tiny"):
        server.client.completions.create(model="gpt-4", prompt="Hi")
    large = json.dumps({"prompt": "x" * (17 << 20)}).encode()
    for expected, *request in (
        (404, "/nowhere"),
        (405, "/v1/completions"),
        (413, "/tokenize", large),
        (413, "/tokenize", iter([large])),
    ):
        status, reply = server.ask(*request)
        assert (status, bool(reply["error"]["message"])) == (expected, True)


def test_every_route_but_health_needs_the_key(server):
    for path in ("/v1/models", "/v1/completions", "/metrics", "/tokenize", "/docs", "/health/../metrics"):
        for headers in (
            {},
            {"Authorization": f"Bearer {KEY}x"},
            {"Authorization": "Bearer \xe9"},
            {"Authorization": KEY},
        ):
            assert server.ask(path, headers=headers)[0] == 401
    assert server.ask("/health", headers={})[0] == server.ask("/v1/models", headers={"X-API-Key": KEY})[0] == 200
    assert server.ask("/v1/models", headers={"X-API-Key": "sk-other"})[0] == 200
    assert KEY not in server.notices


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_hang_up_leave_it_at_once(server, stream):
    before = server.metric("generation_tokens_total")
    connections = [server.send("/v1/completions", ENDLESS | {"stream": stream}) for _ in range(5)]
    assert eventually(lambda: server.metric("sequences_waiting") == 34)
    assert server.metric("kv_cache_usage_ratio") > 0
    with pytest.raises(openai.RateLimitError):
        complete(server, "Hi")
    for connection in connections:
        connection.close()
    assert eventually(lambda: server.metric("kv_cache_pages_held") == server.metric("sequences_waiting") == 0)
    assert server.metric("generation_tokens_total") - before < 6 * 250
    assert complete(server, "Hi").choices


def test_vllms_defaults_change_nothing(server):
    zeros = ("min_tokens", "priority", "top_logprobs", "routed_experts_prompt_start")
    off = ("use_beam_search", "echo", "add_special_tokens", "continue_final_message", "return_token_offsets")
    on = ("include_reasoning", "parallel_tool_calls", "spaces_between_special_tokens", "add_generation_prompt")
    defaults = dict.fromkeys(zeros, 0) | dict.fromkeys(off, False) | dict.fromkeys(on, True)
    defaults |= {"tool_choice": "none", "length_penalty": 1.0, "bad_words": [], "mm_payload": "tensors"}
    defaults |= {"lora_request": None, "verbosity": "medium", "repetition_detection": {"max_pattern_size": 0}}
    reply = chat(server, max_tokens=3, extra_body=defaults | {"request_id": "mine"})
    assert (reply.choices, reply.id) == (chat(server, max_tokens=3).choices, "chatcmpl-mine")


def test_vllms_fields_take_effect(server):
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])

    def choice(**fields):
        body = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 4, "return_token_ids": True} | fields
        return server.ask("/v1/completions", body)[1]["choices"][0]

    assert choice(allowed_token_ids=[a, b], bad_words=["a"])["text"] == "bbbb"
    stopped = choice(logit_bias={a: 100, b: 50}, stop_token_ids=[a], min_tokens=2)
    assert (stopped["token_ids"], stopped["stop_reason"]) == ([b, b, a], a)
    assert choice(truncate_prompt_tokens=2) == choice(prompt=[6, 7])
    assert choice(truncate_prompt_tokens=2, truncation_side="right")["prompt_token_ids"] == [5, 6]
    assert choice(prompt=[9] * 300, truncate_prompt_tokens=-1)["prompt_token_ids"] == [9] * 252

    sampled = {"temperature": 2, "seed": 1, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    best, candidates = complete(server, "Hi", best_of=4, **sampled), complete(server, "Hi", n=4, logprobs=0, **sampled)
    expected = max(candidates.choices, key=lambda each: sum(each.logprobs.token_logprobs))
    assert ([each.text for each in best.choices], best.usage.completion_tokens) == ([expected.text], 12)


def test_a_token_beyond_the_tokenizer_streams_as_no_text(server):
    a = tokenizer.convert_tokens_to_ids("a")
    options = {"max_tokens": 12, "logit_bias": {330: 100, a: 100}, "frequency_penalty": 2, "temperature": 5, "seed": 0}
    chunks = lenient(server, "Hi", **options, logprobs=1, stream=True, extra_body={"return_token_ids": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert {(*each.token_ids, each.text, *each.logprobs.tokens) for each in choices} == {
        (330, "", "token_id:330"),
        (a, "a", "a"),
    }
    *_, last = chat(server, max_tokens=3, logit_bias={330: 100}, logprobs=True, stream=True)
    assert (last.choices[0].delta.content, len(last.choices[0].logprobs.content)) == ("", 3)


@pytest.mark.parametrize("prompt", [[5] * 256, [5] * 300, "x" * 10**5, "x" * (2 << 20)], ids=len)
def test_a_prompt_past_the_context_is_refused_in_the_words_that_clients_look_for(server, prompt):
    requests = [("/v1/completions", {"prompt": prompt})]
    if isinstance(prompt, str):
        requests.append(("/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}))
    for request in requests:
        error = server.ask(*request)[1]["error"]
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 256 tokens" in error["message"]
        tokens = int(re.search(r"prompt is too long: (\d+) tokens > 256 maximum", error["message"])[1])
        assert tokens == pytest.approx(len(prompt), rel=0.01)


def test_a_refusal_is_logged_with_its_cause_and_with_no_key_or_control_character(server):
    server.ask("/v1/completions", {"model": f"marker\x1b[2J\n\x9b {KEY} {'x' * 170}{KEY}", "prompt": "Hi"})
    line = next(line for line in server.process.stderr if "marker" in line)
    assert line.startswith("qinfer: Refused POST /v1/completions with 404: This server has the model")
    assert (line[:-1].isprintable(), KEY[:8] in line) == (True, False)
