"""Reading and writing whole checkpoints."""
