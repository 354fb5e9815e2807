"""What `ottava train` does."""
