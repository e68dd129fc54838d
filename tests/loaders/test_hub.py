"""Downloads, through the real client, from a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from qinfer import QinferError
from qinfer.loaders import find_model
from tests.gguf_files import DATA, rewritten
from tests.models import edited_copy
from tests.processes import assert_one_error_line, qinfer_command
from tests.quantizers import gptq, quantized_copy

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name, commit = path.partition("/resolve/")[2].partition("/")[2], self.server.commit
        if "/owner/model" not in path and "/owner/gated" not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            has_sizes = "blobs=true" in self.path.lower()
            siblings = [{"rfilename": each} | ({"size": len(files[each])} if has_sizes else {}) for each in files]
            listing = {"id": "owner/model", "sha": commit, "siblings": siblings}
            self.reply(200, json.dumps(listing).encode(), {})
        elif "/gated" in path:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            headers = {"ETag": hashlib.sha256(files[name]).hexdigest(), "X-Repo-Commit": commit}
            if window := self.headers["Range"]:
                first, last = map(int, window.removeprefix("bytes=").split("-"))
                self.server.ranged_bytes += last + 1 - first
                self.reply(206, files[name][first : last + 1], headers)
            else:
                self.server.fetched.add(name)
                self.reply(200, files[name], headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched = {path.name: path.read_bytes() for path in tiny("llama").iterdir()}, set()
        server.commit, server.ranged_bytes = COMMIT, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_DISABLE_PROGRESS_BARS"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_then_works_offline(hub, monkeypatch):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "modeling.py", "vocab.json"], b"no")
    arguments = ("run", "owner/model", "-p", "Hi", "--max-tokens", 4)
    monkeypatch.setenv("TQDM_POSITION", "-1")  # draws the bars off a terminal too
    online = qinfer_command(*arguments)
    assert online.returncode == 0, online.stderr
    assert hub.fetched == needed
    assert "model.safetensors" in online.stderr  # its progress bar

    hub.shutdown()
    hub.server_close()
    unreachable = qinfer_command(*arguments)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for offline in (unreachable, qinfer_command(*arguments)):
        assert (offline.returncode, offline.stdout) == (0, online.stdout)


@pytest.mark.parametrize(
    ("model", "words"),
    [("owner/typo", "no folder or Hub model"), ("owner/gated", "is gated.*hf auth login"), ("./no/such", "no folder")],
)
def test_a_model_that_cannot_be_had_is_explained(hub, model, words):
    assert_one_error_line(qinfer_command("run", model, "-p", "Hi"), words)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tiny, tmp_path):
    folder = edited_copy(tiny("llama"), tmp_path / "model", {"model_type": "gpt2"})
    hub.files["config.json"] = (folder / "config.json").read_bytes()
    assert_one_error_line(qinfer_command("run", "owner/model", "-p", "Hi"), '"gpt2".*not supported')
    assert hub.fetched == {"config.json"}


def test_a_quantizers_own_settings_file_is_fetched_and_a_wrong_quant_is_refused_before_the_weights(hub, tiny, tmp_path):
    quantized, _ = quantized_copy(tiny("llama"), tmp_path, *gptq())
    hub.files["model.safetensors"] = (quantized / "model.safetensors").read_bytes()
    hub.files["quantize_config.json"] = b'{"bits": 4}'
    assert_one_error_line(qinfer_command("run", "owner/model", "-p", "Hi", "--quant", "fp8"), "quantizing twice")
    assert hub.fetched == {"config.json", "quantize_config.json"}


@pytest.mark.parametrize(
    ("removed", "added", "words"),
    [("model.safetensors", "pytorch_model.bin", "pickles.*hf download"), ("config.json", "params.json", "own format")],
)
def test_pickles_and_other_formats_are_not_fetched(hub, removed, added, words):
    hub.files[added] = hub.files.pop(removed)
    assert_one_error_line(qinfer_command("run", "owner/model", "-p", "Hi"), words)
    assert added not in hub.fetched


def test_a_plan_fetches_only_headers_and_a_run_that_does_not_fit_no_weights(hub, tiny):
    remote, local = (
        qinfer_command("plan", model, "--gpus", "2xT4", "--json") for model in ("owner/model", tiny("llama"))
    )
    assert remote.stderr == ""
    assert json.loads(remote.stdout)["ranks"] == json.loads(local.stdout)["ranks"]
    refused = qinfer_command("run", "owner/model", "-p", "Hi", "--gpu-memory-utilization", 0.0001)
    assert_one_error_line(refused, "Out of memory.*would fit with --gpu-memory-utilization")
    assert hub.fetched == {"config.json"}


def test_a_converted_folder_runs_from_the_hub(hub, tiny, converted):
    folder = converted(tiny("llama"), quantization="nf4", tensor_parallel_size=2)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    done = qinfer_command("run", "owner/model", "-p", "Hi", "--max-tokens", 2, "--json")
    assert done.returncode == 0, done.stderr
    assert "alone" not in done.stderr
    assert len(json.loads(done.stdout)["ranks"]) == 2


@pytest.fixture
def client(hub, tmp_path, monkeypatch):
    """Points this process's Hub client at the stand-in. `client.fetch()` downloads a model, and returns its folder."""
    url = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(url, token=False).model_info)

    def fetch(revision=None, model="owner/model"):
        source = find_model(model, revision)
        source.download_tokenizer()
        source.download_weights()
        return source.folder

    def offline(is_on=True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_on)

    return SimpleNamespace(fetch=fetch, offline=offline, reference=tmp_path / "cache/models--owner--model/refs/main")


def test_the_cache_moves_on_to_a_new_commit_only_when_it_has_all_of_it(hub, client):
    old, hub.commit = client.fetch(), "b" * 40
    find_model("owner/model").download_tokenizer()  # as a plan does, or a run that is interrupted
    assert client.reference.read_text() == old.name
    client.offline()
    assert client.fetch() == old
    client.offline(False)
    new = client.fetch()
    client.offline()
    assert (client.fetch(), client.reference.read_text()) == (new, "b" * 40)


@pytest.mark.parametrize("fetched", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_model_works_offline_after_another_tool_fetched_part_of_a_new_commit(hub, client, caplog, fetched):
    old, hub.commit = client.fetch(), "b" * 40
    huggingface_hub.hf_hub_download("owner/model", fetched)
    client.offline()
    assert client.fetch() == find_model(str(old.parents[1])).folder == old
    assert "only part of commit bbbbbbb, so commit c0ffee0 is used" in caplog.text


def test_another_revision_never_stands_in_for_one_that_is_incomplete(hub, client):
    client.fetch("8bit")
    hub.commit = "b" * 40
    find_model("owner/model")
    client.offline()
    for revision in (None, hub.commit):
        with pytest.raises(QinferError, match="not all in the cache"):
            client.fetch(revision)


def test_shards_win_over_a_single_file_and_every_template_is_fetched(hub, client, caplog):
    hub.files["part-1.safetensors"] = hub.files["model.safetensors"]
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "part-1.safetensors"}}'
    hub.files["additional_chat_templates/tool_use.jinja"] = b"tools"
    client.fetch()
    assert hub.fetched == hub.files.keys() - {"model.safetensors"}
    assert "The shards are used" in caplog.text


def test_a_tokenizer_comes_from_a_repository_of_its_own(hub, client, tiny):
    hub.files = {name: content for name, content in hub.files.items() if name.startswith("tokenizer")}
    folder = find_model(str(tiny("mistral"))).download_tokenizer("owner/model")
    assert {path.name for path in folder.iterdir()} == {"tokenizer.json", "tokenizer_config.json"}
    client.offline()
    assert find_model(str(tiny("mistral"))).download_tokenizer("owner/model") == folder


@pytest.fixture
def quantizations(hub, tmp_path, monkeypatch):
    """A repository of GGUF files, one of them split and in a folder. Returns the names of that one's parts."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "tokenizers"))
    (folder := tmp_path / "Q8_0").mkdir()
    rewritten("gemma2", folder / "model-Q8_0.gguf", split_max_tensors=15)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in sorted(folder.iterdir())}
    hub.files = parts | {"model-Q4_K_M.gguf": (DATA / "llama.gguf").read_bytes()}
    hub.files |= dict.fromkeys(["README.md", "config.json", "mmproj-F16.gguf", "imatrix.gguf"], b"{}")
    return list(parts)


def test_a_gguf_model_is_fetched_by_its_tag_and_then_works_offline(hub, quantizations, monkeypatch):
    arguments = ("run", "owner/model:Q8_0", "-p", "Hi", "--max-tokens", 4, "--temperature", 0)
    online = qinfer_command(*arguments)
    assert online.returncode == 0, online.stderr
    assert hub.fetched == set(quantizations)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = qinfer_command(*arguments)
    assert (offline.returncode, offline.stdout) == (0, online.stdout)


def test_a_plan_of_a_gguf_model_fetches_little_more_than_its_header(hub, quantizations, tmp_path):
    ballast = {"blk.9.unused.weight": (np.zeros(1 << 20, np.float32), gguf.GGMLQuantizationType.F32)}
    path = rewritten("llama", tmp_path / "model.gguf", edit=lambda tensors: tensors.update(ballast))
    hub.files["model-Q4_K_M.gguf"] = path.read_bytes()
    remote, local = (qinfer_command("plan", each, "--gpus", "2xT4", "--json") for each in ("owner/model:q4_k_m", path))
    assert remote.stderr == ""
    assert json.loads(remote.stdout)["ranks"] == json.loads(local.stdout)["ranks"]
    assert not hub.fetched
    assert hub.ranged_bytes < 100_000


def test_several_quantizations_are_listed_with_those_that_fit(hub, quantizations):
    class Huge(bytes):
        def __len__(self):
            return 20 << 30

    hub.files["model-BF16.gguf"] = Huge()
    listed = r"several GGUF models: .*Q4_K_M \(\d+ KiB\), BF16 \(20.0 GiB\)\. "
    done = qinfer_command("plan", "owner/model", "--gpus", "T4")
    assert_one_error_line(done, listed + "By their sizes, Q8_0, Q4_K_M would fit these cards.*owner/model:Q4_K_M")
    assert not hub.fetched


def test_gguf_files_of_different_commits_work_offline(hub, client, quantizations):
    first, hub.commit = client.fetch(model="owner/model/model-Q4_K_M.gguf"), "b" * 40
    assert client.fetch(model="owner/model:Q8_0").parents[1].name == hub.commit
    with pytest.raises(QinferError, match="has no 'Q2_K', only these: Q8_0"):
        find_model("owner/model:Q2_K")
    client.offline()
    assert client.fetch(model="owner/model:Q4_K_M") == first
    with pytest.raises(QinferError, match="HF_HUB_OFFLINE"):
        find_model("owner/model:Q2_K")


@pytest.mark.slow
def test_the_only_gguf_model_needs_no_tag_and_an_unknown_pattern_stops_its_download(hub, quantizations, tmp_path):
    path = rewritten("llama", tmp_path / "model.gguf", {"tokenizer.ggml.pre": "viking"})
    hub.files = {"model.gguf": path.read_bytes()}
    assert_one_error_line(qinfer_command("run", "owner/model", "-p", "Hi"), "pattern 'viking'.*--tokenizer")
    assert not hub.fetched
