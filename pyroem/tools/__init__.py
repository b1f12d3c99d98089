"""What is built on `fit`: comparing optimisers, choosing K, intervals, and files."""
