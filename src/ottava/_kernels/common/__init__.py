"""The device functions that kernels share: tiles, epilogues, quantized outputs and synchronization."""
