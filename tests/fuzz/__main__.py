"""A long run of the fuzzer: `python tests/fuzz --graphs 20000 --device cpu`.

Seeds run in child processes, so one that crashes or hangs is reported and the run goes on.
"""

import argparse
import faulthandler
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)

SEEDS_IN_A_PROCESS = 250
SECONDS_FOR_A_SEED = 120
STARTED = "started "


def work(seeds, device, large, deterministic):
    from fuzz.run import fault_in_seed

    faulthandler.enable()
    for seed in seeds:
        print(f"{STARTED}{seed}", flush=True)
        faulthandler.dump_traceback_later(SECONDS_FOR_A_SEED, exit=True)
        if fault := fault_in_seed(seed, device, large=large or None, deterministic=deterministic):
            print(fault, flush=True)


def supervise(seeds, device, large, deterministic):
    failed = []
    while seeds:
        part, seed = seeds[:SEEDS_IN_A_PROCESS], seeds[0]
        command = [sys.executable, __file__, "--worker", f"--device={device}"]
        command += [f"--first={part[0]}", f"--graphs={len(part)}", *["--large"] * large]
        command += ["--deterministic"] * deterministic
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:
                if line.startswith(STARTED):
                    seed = int(line.removeprefix(STARTED))
                else:
                    print(line, end="", flush=True)
                    failed.append(seed)
        if child.returncode:
            print(f"seed {seed}: the process ended with status {child.returncode}", flush=True)
            failed.append(seed)
        seeds = range(seed + 1, seeds.stop)
    return sorted(set(failed))


def main():
    parser = argparse.ArgumentParser(prog="python tests/fuzz", description=__doc__)
    parser.add_argument("--graphs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--large", action="store_true", help="only graphs that get tiled")
    parser.add_argument("--deterministic", action="store_true", help="and no float atomics")
    parser.add_argument("--worker", action="store_true", help="run in this very process")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.graphs)
    if options.worker:
        work(seeds, options.device, options.large, options.deterministic)
        return 0
    with tempfile.TemporaryDirectory() as folder:  # random graphs would crowd the user's cache
        os.environ["TENSORWELD_CACHE_DIR"] = folder
        failed = supervise(seeds, options.device, options.large, options.deterministic)
    print(
        f"seeds {seeds.start} to {seeds.stop - 1} on {options.device}: {len(failed)} failed", failed
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
