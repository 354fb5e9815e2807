"""Plain data, checks and helpers that every layer may use. Nothing here knows about a GPU."""
