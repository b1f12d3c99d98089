"""General-purpose numerical helpers, independent of mixtures."""
