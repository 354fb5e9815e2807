"""Plain data, checks and helpers that every layer may use. Nothing here launches one of Ottava's kernels."""
