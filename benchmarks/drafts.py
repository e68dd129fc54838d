"""How much faster drafts make one user's answer, when it rewrites the prompt and when it is free text.

    python -m benchmarks.drafts [MODEL] [--draft lookup|mtp|MODEL] [--quant Q] [--cpu-time]

The model is loaded with and without drafts, and the two take turns. The time runs from the first token to the last.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import psutil

from qinfer import LLM, SamplingParams

_CODE = '''def read_scores(path):
    """Return the scores in a file, by name."""
    scores = {}
    with open(path, encoding="utf-8") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip() or line.startswith("#"):
                continue
            name, separator, value = line.partition("=")
            if not separator:
                raise ValueError(f"Line {number} of {path} has no equals sign")
            scores[name.strip()] = float(value)
    return scores
'''
_PASSAGE = (
    "The ferry left the harbour at dawn, with forty passengers and a cargo of timber. By noon a thick fog had come "
    "down, and the captain, who had made the crossing for thirty years, decided to drop anchor behind the northern "
    "island. Nobody on board complained. The cook made soup, two students played cards, and an old woman told the "
    "children how the lighthouse had been built. When the fog lifted the next morning, they were a mile from the pier."
)
PROMPTS = {
    "Edit code": f"Rename the function to load_scores, and give the whole code.\n\n```python\n{_CODE}```",
    "Quote a passage": f"Repeat this text word for word.\n\n{_PASSAGE}",
    "Tell a story": "Tell a story about a fox who learns to sail.",
    "Explain": "Why is the sky blue? Explain it in detail.",
}


def _workers_cpu_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def _answer(llm: LLM, prompt: str, params: SamplingParams, clock: Callable[[], float]) -> tuple[list[int], float]:
    """Return the tokens, and the seconds for each."""
    engine = llm._engine
    [first] = llm.chat([{"role": "user", "content": prompt}], SamplingParams(max_tokens=1), use_tqdm=False)
    [completion] = engine.prepare(first.prompt_token_ids, params)
    tokens = engine.generate([completion])
    next(tokens)
    began = clock()
    count = sum(1 for _ in tokens)
    return completion.output.token_ids, (clock() - began) / max(count, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="lookup")
    parser.add_argument("--quant")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    clock = _workers_cpu_seconds if arguments.cpu_time else time.perf_counter
    params = SamplingParams(temperature=arguments.temperature, seed=0, max_tokens=arguments.tokens)
    options = {"quantization": arguments.quant, "max_model_len": 1024, "max_num_seqs": 1}

    print("| Answer | Tokens | Tokens/s | With drafts | Ratio | Accepted | Same tokens |\n" + "|---" * 7 + "|")
    with (
        LLM(arguments.model, draft="none", **options) as plain,
        LLM(arguments.model, draft=arguments.draft, **options) as drafting,
    ):
        counts = drafting._engine.client.acceptance
        for name, prompt in PROMPTS.items():
            counts.drafted = counts.accepted = 0
            turns = [
                [_answer(llm, prompt, params, clock) for llm in (plain, drafting)] for _ in range(arguments.rounds)
            ]
            slow, fast = (1 / statistics.median(turn[side][1] for turn in turns) for side in (0, 1))
            (expected, _), (tokens, _) = turns[0]
            cells = [name, len(tokens), f"{slow:.1f}", f"{fast:.1f}", f"{fast / slow:.2f}"]
            cells += [f"{counts.accepted} of {counts.drafted}", "yes" if tokens == expected else "no"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
