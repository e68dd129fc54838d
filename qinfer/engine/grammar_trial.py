"""A program that tries out grammars, since one that is within every limit of size can still crash or stall llguidance.

It reads lines of JSON: the arguments for a tokenizer, and then a format and a text for each grammar. It answers each
grammar with its form for llguidance and its fault, if any. It is run by its path, and imports nothing of qinfer.
"""

import json
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import llguidance

_SECONDS = 1.0  # of the processor, so that a busy machine refuses no more than an idle one
_BYTES = 3 << 30
# Far less than a worker's thread has, so that what passes here is safe there.
_STACK_BYTES = 1 << 20


def main() -> None:
    try:
        tokenizer = llguidance.LLTokenizer(*json.loads(sys.stdin.readline()))
    except ValueError as error:
        for _ in sys.stdin:
            _answer("", f"llguidance cannot read the model's tokenizer ({error})")
        return
    for line in sys.stdin:
        if not (child := os.fork()):
            _limit_this_process()
            _answer(*ThreadPoolExecutor(1).submit(_try_out, tokenizer, *json.loads(line)).result())
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            is_slow = status == -signal.SIGPROF
            _answer(
                "", f"it takes over {_SECONDS:g} s to compile" if is_slow else "it is too large or too deeply nested"
            )


def _limit_this_process() -> None:
    threading.stack_size(_STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _BYTES)):
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (limit, limit))


def _try_out(tokenizer: llguidance.LLTokenizer, kind: Any, text: str) -> tuple[str, str]:
    try:
        grammar = llguidance.grammar_from(kind, text)
    except ValueError as error:
        return "", str(error)
    matcher = llguidance.LLMatcher(
        tokenizer, grammar, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False)
    )
    matcher.compute_bitmask()
    # An object with too many optional properties fails only at its first key.
    for token in (token for mark in '{"' for token in tokenizer.greedy_tokenize(mark)) if kind == "json" else ():
        if matcher.try_consume_tokens([token]):
            matcher.compute_bitmask()
    fault = matcher.get_error().replace("<non-verbose/>", "")
    if fault.startswith("panic") or "Current row has" in fault:
        return "", "it is too large"
    return grammar, "no text can match it" if fault.startswith("NoExtension") else fault


def _answer(grammar: str, fault: str) -> None:
    # The trial's timer must not cut the line short.
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps([grammar, " ".join(fault.split())]), flush=True)


if __name__ == "__main__":
    main()
