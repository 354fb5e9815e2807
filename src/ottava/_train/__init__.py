"""What `ottava train` does. `--help` loads `settings`, `history`, `folder` and `results`, so they avoid PyTorch."""
