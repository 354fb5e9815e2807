"""Compiled kernels in files: packs, the cache, and records of what a run launched. Nothing here compiles."""
