"""What `ottava bench` does."""
