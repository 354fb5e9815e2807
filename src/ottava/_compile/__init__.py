"""Support for `torch.compile`, to which a module's whole call is one operator."""
