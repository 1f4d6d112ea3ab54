"""Positions a second that one thread evaluates in integers, beside the network's reference C.

    python benchmarks/integer_networks.py [NET ...]

Both get shuffled positions of the demo's sample. The C is built with -O3 for this processor, and
works out each position afresh, as we do; an engine updates its accumulators move by move.
"""

from __future__ import annotations

import ctypes
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import interleaved, machine, ratio

from tensorweld import chess

POSITIONS = 32_768
WRAPPER = """
#define NO_MAIN
#include "evaluate.c"
static View views[%d];
int prepare(const char *path) { return load_network(path); }
int put(int n, const char *fen) { return read_fen(fen, views + n); }
void run(int count, int32_t *out) { for (int n = 0; n < count; n++) out[n] = *evaluate(views + n); }
"""


def compare(net: str, records: np.ndarray, folder: Path) -> None:
    network = chess.standard_network(net)
    weights = chess.Model(network).graph.get_weights()
    weights = {name: x.clip(-0.45, 0.45) for name, x in weights.items()}
    chess.save_quantised(path := folder / "net.bin", weights, network.save_list)
    ours = chess.load_network(path, network, threads=1)
    (folder / "evaluate.c").write_text(ours.c_source())
    (folder / "wrapper.c").write_text(WRAPPER % len(records))
    flags = "-O3 -march=native -shared -fPIC wrapper.c -o peer.so"
    subprocess.run(["cc", *flags.split()], cwd=folder, check=True)
    peer, scores = ctypes.CDLL(str(folder / "peer.so")), np.empty(len(records), np.int32)
    assert peer.prepare(bytes(path))
    assert all(peer.put(n, fen.encode()) for n, fen in enumerate(chess.to_fens(records)))
    in_c = partial(peer.run, len(records), ctypes.c_void_p(scores.ctypes.data))
    samples = interleaved({"ours": partial(ours.evaluate, records), "c": in_c}, rounds=7)
    np.testing.assert_array_equal(ours.evaluate(records), scores)
    rate = len(records) / statistics.median(samples["ours"])
    print(f"{net:10}{rate:12,.0f} positions/s   {ratio(samples['c'], samples['ours']):.1f}× the C")


if __name__ == "__main__":
    print(machine())
    chosen = np.random.default_rng(0).choice(chess.load_sample().training, POSITIONS)
    for net in sys.argv[1:] or ["small", "wide"]:
        with tempfile.TemporaryDirectory() as folder:
            compare(net, chosen, Path(folder))
