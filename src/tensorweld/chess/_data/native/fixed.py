"""The formats with 32 bytes a position: bulletformat and marlinformat."""

from __future__ import annotations

from ..marlin import decode_marlin
from ..records import Array
from .compiling import fault_code, kernel, load_record, store


@kernel
def check_bulletformat(records: Array, codes: Array) -> None:
    for index in range(len(records)):
        record = records[index, 0], records[index, 1], records[index, 2], records[index, 3]
        codes[index] = fault_code(record)


@kernel
def decode_marlinformat(data: Array, records: Array, details: Array, codes: Array) -> None:
    for index in range(len(records)):
        record, (ply, clock, facts) = decode_marlin(load_record(data, 32 * index))
        store(records, details, index, record, ply, clock, facts)
        codes[index] = fault_code(record)
