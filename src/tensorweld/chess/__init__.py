"""Training data for chess engines' networks, and the export that an engine loads."""

from ._errors import ChessError, DataError, QuantisationError, QuantisationWarning
from ._export import SaveEntry, quantise, save_quantised, standard_save_list, warn_of_overflow
from ._fen import from_fens, to_fens
from ._filters import FORMATS, Counts, Filter, default_filter
from ._inference import QuantisedNetwork
from ._optimiser_state import OptimiserState, load_optimiser_state, save_optimiser_state
from ._positions import Positions
from ._readers.detect import detect_format
from ._reading import Dataset, open_bulletformat
from ._records import RECORD, to_boards
from ._sample import Sample, load_sample
from ._stream import Stream
from ._tools import Summary, convert, interleave, shuffle, summarise

__all__ = [
    "FORMATS",
    "RECORD",
    "ChessError",
    "Counts",
    "DataError",
    "Dataset",
    "Filter",
    "OptimiserState",
    "Positions",
    "QuantisationError",
    "QuantisationWarning",
    "QuantisedNetwork",
    "Sample",
    "SaveEntry",
    "Stream",
    "Summary",
    "convert",
    "default_filter",
    "detect_format",
    "from_fens",
    "interleave",
    "load_optimiser_state",
    "load_sample",
    "open_bulletformat",
    "quantise",
    "save_optimiser_state",
    "save_quantised",
    "shuffle",
    "standard_save_list",
    "summarise",
    "to_boards",
    "to_fens",
    "warn_of_overflow",
]
