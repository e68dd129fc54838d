"""What structured output and each of the rarer samplers add to a decode step.

    python -m benchmarks.sampling [MODEL] [--batch N]

A step's time swings by more than these costs, so the two are timed apart. The model answers once in JSON, which gives
the time of a step. Then that answer's logits are replayed through each kind of sampler, and through a plain one.
"""

import argparse
import statistics
import time
from typing import Any

import torch

from qinfer import LLM, SamplingParams
from qinfer.commands.shared import DEFAULT_MODEL
from qinfer.worker.sampler import Sampler, sample
from qkernels import load_backend

_CITY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "people": {"type": "integer"}, "about": {"type": "string"}},
    "required": ["name", "people", "about"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _CITY, "minItems": 4}
_PLAIN: dict[str, Any] = {"temperature": 0.7, "top_p": 0.95, "seed": 0, "max_tokens": 128}
_KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "JSON schema": {"structured_outputs": {"json": _SCHEMA}},
    "100 banned strings": {"banned_strings": [f"{a}{b}ivers down" for a in "abcdefghst" for b in "aehilnorst"]},
    "DRY": {"dry_multiplier": 0.8},
    "XTC": {"xtc_probability": 0.5},
    "typical_p": {"typical_p": 0.9},
    "nsigma": {"nsigma": 1.5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    with LLM(arguments.model, device="cpu", max_model_len=512, draft="none") as llm:
        engine, batch = llm._engine, arguments.batch
        chat = [{"role": "user", "content": "Describe four large cities, in JSON."}]
        [output] = llm.chat(chat, SamplingParams(n=batch, **_PLAIN | _KINDS["JSON schema"]), use_tqdm=False)
        step_s = batch / engine.client.decode.tokens_per_s
        prompt, answer = output.prompt_token_ids, output.outputs[0].token_ids[:-1]
        logits = llm.logits(prompt + answer)[len(prompt) - 1 : -1]
        params = {
            name: engine.prepare(prompt, SamplingParams(**_PLAIN | own))[0].params for name, own in _KINDS.items()
        }
        vocabulary, backend = engine._settings.grammars.vocabulary, load_backend(engine.placement.backend)
    assert vocabulary is not None
    torch.set_num_threads(1)  # so that this thread's time is all of the work, whatever else is running

    def seconds_per_step(name: str) -> float:
        samplers = [Sampler(params[name], str(row), prompt) for row in range(batch)]
        for sampler in samplers if name != "plain" else ():
            sampler.prepare(vocabulary)
        began = time.thread_time()
        for row, token in zip(logits, answer, strict=True):
            sample(row.expand(batch, -1).contiguous(), samplers, backend)
            for sampler in samplers:
                sampler.count(token)
        return (time.thread_time() - began) / len(answer)

    rounds = [{name: seconds_per_step(name) for name in _KINDS} for _ in range(3)]
    print(f"A step of {batch} takes {step_s * 1e3:.1f} ms.")
    for name in list(_KINDS)[1:]:
        added = statistics.median(each[name] - each["plain"] for each in rounds)
        print(f"{name:20} {added * 1e6:+7.0f} µs {added / step_s:+7.1%}")


if __name__ == "__main__":
    main()
