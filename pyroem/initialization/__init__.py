"""Initial parameters: from k-means++, random rows, a tree, a projection or the user, and for programs."""

from pyroem.initialization.seeding import initialize_at_random_rows, initialize_kmeans_plus_plus
from pyroem.initialization.user_supplied import anchor_background, append_background, initialize_from_mixture

__all__ = [
    "anchor_background",
    "append_background",
    "initialize_at_random_rows",
    "initialize_from_mixture",
    "initialize_kmeans_plus_plus",
]
