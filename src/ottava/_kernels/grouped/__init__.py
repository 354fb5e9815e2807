"""The kernels of grouped matrices, as in a mixture of experts. `_core/groups.py` describes their layout."""
