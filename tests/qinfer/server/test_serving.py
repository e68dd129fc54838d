"""Starting and ending the server."""

import signal
import socket

import openai
import pytest

from qinfer import QinferError
from qinfer.server.settings import find_api_keys, read_chat_template
from tests.models import edited_copy
from tests.processes import assert_one_error_line, eventually, is_alive, qinfer_command, workers_of
from tests.qinfer.server.servers import serving
from tests.quantizers import gptq, quantized_copy

HI = [{"role": "user", "content": "Hi"}]
LONG = {"prompt": [5], "max_tokens": 250, "ignore_eos": True}


@pytest.mark.usefixtures("fresh_interpreters")
def test_aphrodites_line_works_and_sigterm_drains(tiny, tmp_path):
    source = edited_copy(tiny("llama"), tmp_path / "long", {"max_position_embeddings": 16384})
    model, _ = quantized_copy(source, tmp_path, *gptq())
    (tmp_path / "template").write_text("{% for m in messages %}{{ m.content }}!{% endfor %}", encoding="utf-16")
    line = (
        f"--host 127.0.0.1 --port 7860 --download-dir {tmp_path} --model {model} --dtype float16 --kv-cache-dtype "
        "fp8_e5m2 --max-model-len 12000 --tensor-parallel-size 3 --gpu-memory-utilization 0.97 --enforce-eager "
        "--launch-kobold-api --port 3000 --trust-remote-code --disable-log-stats --api-keys KEY --block-size 8 "
        f"--max-paddings 512 --swap-space 10 --chat-template {tmp_path / 'template'} --served-model-name dolf "
        "--max-context-len-to-capture 512 --max-num-batched-tokens 24000 --max-num-seqs 46 --quantization gptq "
        "--language-model-only --limit-mm-per-prompt image=0 --mamba-cache-mode align"
    )
    with serving(*line.split(), key="KEY") as server:
        for flag in ("--trust-remote-code", "--block-size", "--swap-space", "--language-model-only"):
            assert server.notices.count(flag) == 1
        assert server.ask("/api/v1/model")[1] == {"result": "dolf"}
        assert server.ask("/v1/models", headers={})[0] == 401
        tokens = server.ask("/tokenize", {"model": "dolf", "messages": HI})[1]["tokens"]
        assert server.ask("/detokenize", {"tokens": tokens})[1] == {"prompt": "Hi!"}

        workers = workers_of(server.process.pid)
        options = {"max_tokens": 12, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        stream = server.client.chat.completions.create(model="dolf", messages=HI, stream=True, **options)
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 12
        assert server.process.wait(30) == 0
        assert all("Finishing 1 open request" in line or "with 401" in line for line in server.process.stderr)
        assert (len(workers), any(map(is_alive, workers))) == (3, False)


@pytest.mark.usefixtures("fresh_interpreters")
def test_vllms_line_works_and_a_dead_worker_fails_requests_and_the_server(tiny, tmp_path):
    model = edited_copy(tiny("llama"), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    line = "--tensor-parallel-size 2 --quantization bitsandbytes --load-format bitsandbytes --served-model-name phi"
    with serving(model, *line.split(), "--max-num-seqs", 8) as server:
        with pytest.raises(openai.BadRequestError, match="--chat-template"):
            server.client.chat.completions.create(model="phi", messages=HI)
        whole, streamed = (server.send("/v1/completions", LONG | {"n": 6, "stream": each}) for each in (False, True))
        assert eventually(lambda: (server.metric("sequences_running"), server.metric("sequences_waiting")) == (8, 4))

        workers = workers_of(server.process.pid)
        workers[-1].send_signal(signal.SIGKILL)
        assert whole.getresponse().status == 500
        assert b'data: {"error":{"message":"Worker' in streamed.getresponse().read()
        assert server.process.wait(30) == 1
        refusal, ending = server.process.stderr
        assert ("no chat template" in refusal, ending.startswith("qinfer: error: Worker")) == (True, True)
        assert not any(map(is_alive, workers))


def test_a_busy_port_is_reported_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = qinfer_command("serve", "./no/such/model", "--port", taken.getsockname()[1])
    assert_one_error_line(done, "already in use.*--port")


def test_the_key_may_come_from_the_environment_but_never_be_empty(monkeypatch):
    monkeypatch.delenv("QINFER_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert (find_api_keys([]), find_api_keys(["flag"])) == (("theirs",), ("flag",))
    with pytest.raises(QinferError, match="empty"):
        find_api_keys(["key", ""])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("no/such.jinja", "Cannot read"),
        ("{% for m in messages %}", "not valid Jinja"),
        ('{"chat_template": "{{ messages }}",}', "from the JSON"),
    ],
)
def test_a_bad_template_is_refused_at_the_start(given, words):
    with pytest.raises(QinferError, match=words):
        read_chat_template(given)
