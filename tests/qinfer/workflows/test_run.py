import json
import os
import pty
import re
import signal
import subprocess

import pytest

from qinfer import LLM, QinferError
from qinfer.text.encoding import decode_text
from qinfer.utils.terminal import print_answer
from qinfer.workflows import answering
from qinfer.workflows.chat import chat as hold_chat
from tests.models import byte_level_tokenizer, edited_copy, oracle, oracle_greedy
from tests.processes import QINFER, assert_one_error_line, qinfer_command

SHORT = ("--dtype", "float32", "--max-tokens", 6)


def report(*arguments, **options):
    done = qinfer_command("run", *arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def greedy_after(folder, text, quantization=None):
    prompt = byte_level_tokenizer().encode(text, add_special_tokens=False)
    return oracle_greedy(oracle(folder, quantization), prompt, 6)


def text_after(folder, text):
    return byte_level_tokenizer().decode(greedy_after(folder, text), skip_special_tokens=True)


def test_prompts_go_through_the_template_and_stream_in_order(tiny):
    arguments = (tiny("llama"), "-p", "[bold]one", "-p", "two", "--tp", 2, *SHORT)
    outputs = report(*arguments)["outputs"]
    expected = [greedy_after(tiny("llama"), f"<s>[user] {text}\n[assistant]") for text in ("[bold]one", "two")]
    assert [output["token_ids"] for output in outputs] == expected

    done = qinfer_command("run", *arguments)
    assert done.stdout == f"{outputs[0]['text']}\n\n{outputs[1]['text']}\n"
    summary = r"per rank: weights [\d.]+, [\d.]+ MiB .* backend \w+ .* decode [\d.]+ tokens/s"
    assert re.fullmatch(summary, done.stderr.splitlines()[-1])


def test_vllms_spellings_and_a_raw_prompt_from_stdin(tiny):
    flags = "--tensor_parallel_size 2 --quantization bitsandbytes --load-format bitsandbytes --kv-cache-dtype auto"
    flags += " --gpu-memory-utilization 0.8 --max-num-seqs 8 --enforce-eager --trust-remote-code --raw"
    result = report("--model", tiny("llama"), *flags.split(), *SHORT, stdin="café\r\nfox\r\n".encode("utf-16"))
    assert result["outputs"][0]["token_ids"] == greedy_after(tiny("llama"), "<s>café\nfox", "nf4")
    assert min(result["prefill_tokens_per_s"], result["decode_tokens_per_s"]) > 0
    # One page holds this prompt and answer: 2 layers, keys and values, 2 KV heads a rank, 64 float32 features.
    assert [rank["kv_bytes"] for rank in result["ranks"]] == [16 * 2 * 2 * 2 * 64 * 4] * 2


def test_sampling_follows_the_generation_config_unless_a_flag_says_otherwise(tiny, tmp_path):
    folder = edited_copy(tiny("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 5.0}', encoding="utf-8-sig")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text(encoding="utf-8"), encoding="utf-16")
    greedy = greedy_after(tiny("llama"), "<s>Hi")
    arguments = (folder, "-p", "Hi", "--raw", "--seed", 0, *SHORT)
    assert report(*arguments)["outputs"][0]["token_ids"] != greedy
    assert report(*arguments, "--top-k", 1)["outputs"][0]["token_ids"] == greedy


def test_a_terminal_gets_a_chat_that_remembers_and_survives_a_long_message(tiny):
    ours, theirs = pty.openpty()
    command = [*QINFER, "run", *map(str, (tiny("llama"), "--max-model-len", 100, *SHORT))]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        os.write(ours, b"one\n" + b"x" * 200 + b"\n\ntwo\n\x04")
        answers, errors = (stream.decode() for stream in chat.communicate(timeout=120))
    os.close(ours)
    os.close(theirs)
    assert chat.returncode == 0
    assert "the context holds 100" in errors

    history, expected = "<s>", ""
    for message in ("one", "two"):
        history += f"[user] {message}\n[assistant]"
        text = text_after(tiny("llama"), history)
        history, expected = f"{history} {text}\n", f"{expected}{text}\n"
    assert answers == expected


def test_a_chat_has_a_system_message_and_commands(tiny):
    ours, theirs = pty.openpty()
    command = [*QINFER, "run", *map(str, (tiny("llama"), "--system", "Be brief.", *SHORT))]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        os.write(ours, b"one\n/help\n/claer\n/clear\n/etc/hosts\n/bye\nunread\n")
        answers, errors = (stream.decode() for stream in chat.communicate(timeout=120))
    os.close(ours)
    os.close(theirs)
    prompts = [f"<s>[system] Be brief.\n[user] {message}\n[assistant]" for message in ("one", "/etc/hosts")]
    assert (chat.returncode, answers) == (0, "".join(f"{text_after(tiny('llama'), each)}\n" for each in prompts))
    assert re.search("/bye .*no command /claer", errors, re.DOTALL)


def test_ctrl_c_stops_an_answer_and_keeps_the_conversation(tiny, monkeypatch):
    lines, prompts, printed = iter(["one", "two", "/bye"]), [], []

    def print_until_ctrl_c(text):
        printed.append(text)
        if len(printed) == 2:
            signal.raise_signal(signal.SIGINT)

    with LLM(tiny("llama"), dtype="float32") as llm:
        prompter = answering.Prompter(llm._engine, {"max_tokens": 100, "ignore_eos": True}, raw=False, system=None)
        monkeypatch.setattr(prompter, "encode", lambda chat, real=prompter.encode: prompts.append(chat) or real(chat))
        monkeypatch.setattr("builtins.input", lambda *_: next(lines))
        monkeypatch.setattr(answering, "print_answer", print_until_ctrl_c)
        hold_chat(prompter)
    assert [message["content"] for message in prompts[-1]] == ["one", "".join(printed[:2]), "two"]
    assert len(printed) > 2 + 40  # the second answer goes on, though not each of its tokens completes a character


def test_a_system_message_that_the_template_would_drop_is_refused(tiny, tmp_path):
    folder = edited_copy(tiny("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert_one_error_line(qinfer_command("run", folder, "-p", "Hi", "--system", "Be brief."), "ignores a system")


def test_input_far_past_the_context_is_refused_without_tokenizing_or_reading_it_all(tiny):
    assert_one_error_line(qinfer_command("run", tiny("llama"), stdin=b"word " * 700_000), "3,500,000 characters.*256")
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        done = subprocess.run([*QINFER, "run", tiny("llama")], stdin=endless.stdout, capture_output=True, text=True)
        endless.kill()
    assert_one_error_line(done, "far more than the context of 256")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_control_characters_spelt_out(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    print_answer(text := "\x1b]52;c;AA\a\x9b2J\b\r\x7f\u202e é\t\r\n")
    spelt_out = r"\x1b]52;c;AA\x07\x9b2J\x08\r\x7f\u202e" + " é\t\r\n"
    assert capsys.readouterr().out == (spelt_out if is_terminal else text)


def test_an_error_that_quotes_a_checkpoint_has_no_control_character(tiny, tmp_path):
    folder = edited_copy(tiny("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    assert_one_error_line(qinfer_command("run", folder, "-p", "Hi"), r"\\x1b\[2J")


def test_the_main_job_answers_its_demo_question(real_model):
    done = qinfer_command("run", "--quant", "fp8", "--tp", 2, "--max-tokens", 24)
    assert done.returncode == 0, done.stderr
    assert "scatter" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-p", "x" * 300], r"3\d\d tokens.*holds 256"),
        (["--tp", "two"], "--tp.*not a valid integer"),
        (["--quant", "fp6"], "one of.*nf4.*'fp6'"),
        (["--top-p", "2"], "top_p"),
        (["--model", "other"], "different models"),
        (["--system", "Be brief.", "--raw"], "Leave out --raw"),
        (["--batch", "prompts.jsonl"], "Leave out -p"),
        (["--no-such-flag"], "No such option"),
    ],
)
def test_bad_input_gets_one_line(tiny, arguments, words):
    assert_one_error_line(qinfer_command("run", tiny("llama"), "-p", "Hi", *arguments), words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_piped_text_is_read_however_it_was_saved(encoding):
    assert decode_text("café — 5 €\r\nnext\r".encode(encoding), "Input") == "café — 5 €\nnext\n"


def test_piped_binary_data_is_refused():
    with pytest.raises(QinferError, match="Input is not text"):
        decode_text(b"\x89PNG\0\0", "Input")


def test_far_too_much_input_is_refused_before_the_weights_are_needed(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny("llama") / "config.json").read_bytes())
    assert_one_error_line(qinfer_command("run", tmp_path, stdin=b"x" * (5 << 20)), "far more than the context of 256")
