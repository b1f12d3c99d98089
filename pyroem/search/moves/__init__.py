"""The moves of the search. Each is a `driver.Move`."""

from pyroem.search.moves.exchange import Exchange
from pyroem.search.moves.insertion import Insertion
from pyroem.search.moves.local import LocalSplitMerge
from pyroem.search.moves.split_merge import SplitMerge
from pyroem.search.moves.swap import RandomSwap

__all__ = ["Exchange", "Insertion", "LocalSplitMerge", "RandomSwap", "SplitMerge"]
