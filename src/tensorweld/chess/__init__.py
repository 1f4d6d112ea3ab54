"""Chess engines' networks: their data, their training, and the export that an engine loads."""

import sys as _sys

from . import _old_names, schedules
from ._data.bitboards import to_boards
from ._data.fen import from_fens, to_fens
from ._data.filters import FILTERS, FORMATS, Counts, Filter, default_filter
from ._data.positions import Positions
from ._data.readers.detect import detect_format
from ._data.reading import Dataset, open_bulletformat
from ._data.records import RECORD
from ._data.sample import Sample, load_sample
from ._data.stream import Stream
from ._data.tools import Summary, convert, interleave, rescore, shuffle, summarise
from ._engines.inference import QuantisedNetwork
from ._engines.loading import IntegerNetwork, load_network
from ._errors import (
    ChessError,
    DataError,
    DivergedError,
    QuantisationError,
    QuantisationWarning,
    TrainingWarning,
)
from ._networks.active import active_features
from ._networks.board import Board, from_numpy
from ._networks.export import (
    NO_PADDING,
    SaveEntry,
    quantise,
    save_quantised,
    standard_save_list,
    warn_of_overflow,
)
from ._networks.features import FeatureSet, OutputBuckets, chess768, king_buckets, material_count
from ._networks.network import Network, fake_quantise, perspective_network
from ._networks.rescaling import rescale
from ._networks.standard import NETWORKS, standard_network
from ._networks.threats import pawn_pairs, threats
from ._training.checkpoints import Checkpoint, LogRow, load_checkpoint
from ._training.loss_inputs import LossInputs
from ._training.model import Model, Superbatch
from ._training.optimiser_state import OptimiserState, load_optimiser_state, save_optimiser_state
from ._training.recipe import OPTIMISERS, Recipe, Stage
from ._training.run import TrainingResult, train

_sys.meta_path.append(_old_names.OldNames())

__all__ = [
    "FILTERS",
    "FORMATS",
    "NETWORKS",
    "NO_PADDING",
    "OPTIMISERS",
    "RECORD",
    "Board",
    "Checkpoint",
    "ChessError",
    "Counts",
    "DataError",
    "Dataset",
    "DivergedError",
    "FeatureSet",
    "Filter",
    "IntegerNetwork",
    "LogRow",
    "LossInputs",
    "Model",
    "Network",
    "OptimiserState",
    "OutputBuckets",
    "Positions",
    "QuantisationError",
    "QuantisationWarning",
    "QuantisedNetwork",
    "Recipe",
    "Sample",
    "SaveEntry",
    "Stage",
    "Stream",
    "Summary",
    "Superbatch",
    "TrainingResult",
    "TrainingWarning",
    "active_features",
    "chess768",
    "convert",
    "default_filter",
    "detect_format",
    "fake_quantise",
    "from_fens",
    "from_numpy",
    "interleave",
    "king_buckets",
    "load_checkpoint",
    "load_network",
    "load_optimiser_state",
    "load_sample",
    "material_count",
    "open_bulletformat",
    "pawn_pairs",
    "perspective_network",
    "quantise",
    "rescale",
    "rescore",
    "save_optimiser_state",
    "save_quantised",
    "schedules",
    "shuffle",
    "standard_network",
    "standard_save_list",
    "summarise",
    "threats",
    "to_boards",
    "to_fens",
    "train",
    "warn_of_overflow",
]
