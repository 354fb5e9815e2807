"""Triton kernels and their launcher. Importing this package imports Triton."""
