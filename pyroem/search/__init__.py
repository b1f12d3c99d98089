"""The search for a good local optimum. `driver.py` is its one loop, `moves/` propose, and `starts.py` runs it."""

from pyroem.search.config import SearchConfig, SearchContext

__all__ = ["SearchConfig", "SearchContext"]
