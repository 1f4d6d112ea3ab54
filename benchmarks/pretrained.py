"""SmolLM2-135M and ViT-base against transformers in float32.

python benchmarks/pretrained.py [decode] [prompt] [vit] [start] [--alone]
"""

from __future__ import annotations

import argparse
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import interleaved, machine, report

from tensorweld.models import ImageClassifier, LanguageModel

LANGUAGE, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"
PROMPT, DECODED = 512, 48


def peer(kind: str, name: str):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    return torch, getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def stored(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(LANGUAGE, name))


def compare(title: str, contenders: dict[str, Callable[[], object]], rounds: int) -> None:
    samples = interleaved(contenders, rounds, pause=0.02)
    if len(samples) > 1:
        report(title, samples)
    else:
        print(f"{title}: {statistics.median(samples['tensorweld']) * 1e3:.1f} ms")


def decode(options: argparse.Namespace) -> None:
    """Greedy tokens a second after a short prompt, whose own time is left out."""
    model = LanguageModel(LANGUAGE)
    model.stop_tokens = set()
    ids = model.encode("Once upon a time, in a small village by the sea,")
    made: dict[str, list[int]] = {}

    def rate(name: str, tokens) -> float:
        made[name] = [next(tokens)]
        start = time.perf_counter()
        made[name] += tokens
        return DECODED / (time.perf_counter() - start)

    rates = {"tensorweld": lambda: rate("tensorweld", model.tokens(ids, DECODED + 1))}
    rates["bandwidth limit"] = bandwidth_limit(stored("model.safetensors").stat().st_size)
    if not options.alone:
        torch, theirs = peer("AutoModelForCausalLM", LANGUAGE)
        rates["transformers"] = lambda: rate("transformers", greedy(torch, theirs, ids))
    rates["tensorweld"]()  # compiles
    rounds = [{name: run() for name, run in rates.items()} for _ in range(options.rounds)]
    assert all(tokens == made["tensorweld"] for tokens in made.values()), made
    for name in rates:
        median = statistics.median(each[name] for each in rounds)
        ratio = statistics.median(each["tensorweld"] / each[name] for each in rounds)
        print(f"decode  {name:<16}{median:6.1f} tokens/s; tensorweld has {ratio:.2f} times that")


def greedy(torch, model, ids: list[int]):
    from transformers import DynamicCache

    renamed = "cache" in inspect.signature(model.forward).parameters
    cache = {"cache" if renamed else "past_key_values": DynamicCache()}
    for _ in range(DECODED + 1):
        ids = [int(model(torch.tensor([ids]), logits_to_keep=1, **cache).logits[0, -1].argmax())]
        yield ids[0]


def bandwidth_limit(size: int) -> Callable[[], float]:
    """How often a second NumPy's BLAS can read as many bytes as the weights have, at best."""
    matrix, vector = np.ones((size // 4096, 1024), np.float32), np.ones(1024, np.float32)

    def passes() -> float:
        times = interleaved({"read": lambda: matrix @ vector}, rounds=5, seconds=0.02)["read"]
        time.sleep(0.15)  # until its threads stop spinning
        return 1 / min(times)

    return passes


def prompt(options: argparse.Namespace) -> None:
    """From the tokens of a prompt to the first new one."""
    model = LanguageModel(LANGUAGE)
    model.stop_tokens = set()
    ids = np.random.default_rng(0).integers(100, 40_000, PROMPT).tolist()
    contenders = {"tensorweld": lambda: next(model.tokens(ids, 1))}
    if not options.alone:
        torch, theirs = peer("AutoModelForCausalLM", LANGUAGE)
        contenders["torch"] = lambda: next(greedy(torch, theirs, ids))
        assert contenders["torch"]() == contenders["tensorweld"]()
    compare(f"prompt of {PROMPT} tokens", contenders, options.rounds)


def vit(options: argparse.Namespace) -> None:
    model = ImageClassifier(VISION)
    pixels = np.random.default_rng(0).uniform(-1, 1, (1, 3, 224, 224)).astype(np.float32)
    contenders = {"tensorweld": lambda: model.logits(pixels)}
    if not options.alone:
        torch, theirs = peer("AutoModelForImageClassification", VISION)
        contenders["torch"] = lambda: theirs(torch.from_numpy(pixels)).logits
        np.testing.assert_allclose(*(np.asarray(f()) for f in contenders.values()), atol=1e-3)
    compare("ViT-base, one picture", contenders, options.rounds)


def start(options: argparse.Namespace) -> None:
    """A new process that prints one token, with an empty cache of code and then with that cache."""
    LanguageModel(LANGUAGE)  # downloads
    command = [sys.executable, "-m", "tensorweld", "generate", LANGUAGE, "--max-tokens", "1"]
    command += ["--prompt", "The capital of France is"]
    with tempfile.TemporaryDirectory() as folder:
        for title in ("cold", "from the cache"):
            began = time.perf_counter()
            settings = os.environ | {"TENSORWELD_CACHE_DIR": folder}
            subprocess.run(command, env=settings, capture_output=True, check=True)
            print(f"first token, {title}: {time.perf_counter() - began:.1f} s")


def main() -> None:
    cases = {case.__name__: case for case in (decode, prompt, vit, start)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    options = parser.parse_args()
    print(machine())
    for name in options.cases or cases:
        cases[name](options)


if __name__ == "__main__":
    main()
