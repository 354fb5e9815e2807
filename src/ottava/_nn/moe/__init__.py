"""Mixtures of experts: the modules, and the functions that route tokens to them."""
