"""Damage files in every format: `python fuzz.py FOLDER ROUNDS`, with a file named for each format.

Whatever the bytes, reading ends, raises only `DataError`, and yields only possible positions.
"""

import contextlib
import random
import sys
from pathlib import Path

from tensorweld.chess import FORMATS, DataError, Dataset, Filter, detect_format
from tensorweld.chess._data.readers import fixed
from tensorweld.chess._data.validity import fault_codes


def damage(data, generator):
    data = bytearray(data[: generator.choice([100, 1000, 6000])])
    for _ in range(generator.randint(1, 6)):
        at, length = generator.randrange(len(data) + 1), generator.choice([1, 1, 2, 4, 40, 999])
        noise = generator.choice(
            [b"\0", b"\xff", b"\n", b"|", b'"', b"9", generator.randbytes(length)]
        )
        data[at : at + generator.choice([0, length, length])] = (noise * length)[:length]
    return data


def main(folder, rounds):
    fixed.WORTH_NUMBA = 0
    path, generator = folder / "damaged", random.Random(0)
    expected = (folder / "bulletformat").read_bytes()
    for format in FORMATS:
        whole, refused = (folder / format).read_bytes(), 0
        if format != "book":
            assert Dataset(folder / format, filter=Filter()).records().tobytes() == expected, format
        for _ in range(rounds):
            path.write_bytes(damage(whole, generator))
            with contextlib.suppress(DataError):
                detect_format(path)
            data = Dataset(path, format=format, filter=Filter(), skip_bad=True)
            assert not fault_codes(data.records()).any(), format
            refused += bool(data.counts.bad)
        assert refused > rounds // 2, format


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
