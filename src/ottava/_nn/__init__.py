"""The modules, with Transformer Engine's names. They own parameters and check arguments, and compute nothing."""
