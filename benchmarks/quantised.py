"""Language models against llama.cpp, on the same GGUF files and threads.

python benchmarks/quantised.py [speed] [start] [quality] --peer FOLDER [--large] [--kinds Q4_0 ...]

FOLDER holds `llama_peer.py`, which builds llama.cpp, has it make the files, and times it.
"""

from __future__ import annotations

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from pretrained import LANGUAGE, bandwidth_limit
from timing import machine

from tensorweld.models import LanguageModel

PROMPT, DECODED = 512, 128
LARGE = {  # about a billion weights
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
# Prints the most memory that the process has held, in kilobytes.
FIRST_TOKEN = """
import sys
from tensorweld.models import LanguageModel
LanguageModel(sys.argv[1]).generate("The capital of France is", 1)
print(next(x.split()[1] for x in open("/proc/self/status") if x.startswith("VmHWM")))
"""


def random_model(folder: Path) -> str:
    """SmolLM2's vocabulary, on larger layers of random weights."""
    if not folder.exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        config = AutoConfig.from_pretrained(LANGUAGE, **LARGE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(LANGUAGE).save_pretrained(folder)
    return str(folder)


def speeds(model: LanguageModel) -> tuple[float, float]:
    """Tokens a second, measured as the peer's are."""
    start = time.perf_counter()
    next(model.tokens(range(100, 100 + PROMPT), 1))
    prompt = PROMPT / (time.perf_counter() - start)
    tokens = model.tokens(range(100, 108), DECODED + 1)
    next(tokens)
    start = time.perf_counter()
    return prompt, len(list(tokens)) / (time.perf_counter() - start)


def speed(peer, kind: str, path: Path, options: argparse.Namespace) -> None:
    model, limit = (
        LanguageModel(path, threads=options.threads),
        bandwidth_limit(path.stat().st_size),
    )
    model.stop_tokens = set()
    list(model.tokens(range(100, 164), 2))  # compiles, and touches every page
    rounds = [
        (speeds(model), peer.speeds(path, options.threads), limit()) for _ in range(options.rounds)
    ]
    for n, title in enumerate(("prompt", "decoding")):
        ours, theirs = (statistics.median(x[side][n] for x in rounds) for side in (0, 1))
        ratio = statistics.median(x[0][n] / x[1][n] for x in rounds)
        print(
            f"{kind:<8}{title:<10}{ours:7.1f} tokens/s, llama.cpp {theirs:7.1f}: {ratio:.2f} times"
        )
    share = statistics.median(x[0][1] / x[2] for x in rounds)
    print(f"{kind:<8}decoding has {share:.0%} of the bandwidth", flush=True)


def start(peer, kind: str, path: Path, options: argparse.Namespace) -> None:
    """A new process that makes one token. The first run fills the cache, and does not count."""
    times = []
    for _ in range(options.rounds + 1):
        began = time.perf_counter()
        held = int(subprocess.check_output([sys.executable, "-c", FIRST_TOKEN, path])) << 10
        times.append(time.perf_counter() - began)
    size = path.stat().st_size
    print(
        f"{kind:<8}first token {statistics.median(times[1:]):.2f} s; "
        f"{held >> 20} MB held, {held / size:.2f} times the file's {size >> 20}"
    )


def quality(peer, kind: str, path: Path, options: argparse.Namespace) -> None:
    """The mean Kullback-Leibler divergence from transformers in float32, over Python's licence."""
    import torch
    from transformers import AutoModelForCausalLM

    model = LanguageModel(path)
    ids = model.encode(Path(os.__file__).with_name("LICENSE.txt").read_text())[:PROMPT]
    exact = AutoModelForCausalLM.from_pretrained(options.source, dtype=torch.float32)
    with torch.no_grad():
        wanted = exact(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    ours, theirs = (
        float((wanted.exp() * (wanted - torch.tensor(x).double().log_softmax(-1))).sum(-1).mean())
        for x in (np.asarray(model.logits(ids)), peer.logits(path, ids))
    )
    print(f"{kind:<8}divergence {ours:.3g}, llama.cpp {theirs:.3g}: {ours / theirs:.2f} times")


def main() -> None:
    cases = {case.__name__: case for case in (speed, start, quality)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--peer", required=True, metavar="FOLDER")
    parser.add_argument("--large", action="store_true", help="a random model of a billion weights")
    parser.add_argument("--kinds", nargs="+", default=["BF16", "Q8_0", "Q4_0", "Q4_K_M"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    sys.path.append(options.peer)
    peer = importlib.import_module("llama_peer")
    options.source = random_model(peer.HOME / "random-1B") if options.large else LANGUAGE
    print(machine())
    for name in options.cases or cases:
        for kind in options.kinds:
            cases[name](peer, kind, peer.gguf_file(kind, options.source), options)


if __name__ == "__main__":
    main()
