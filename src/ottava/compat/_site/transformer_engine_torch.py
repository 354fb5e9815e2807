"""The one function of Transformer Engine's C++ extension that Megatron calls itself."""

from ottava._nn.context_parallel import thd_get_partitioned_indices

__all__ = ["thd_get_partitioned_indices"]
