"""What a device can run, and how kernels are compiled, stored, launched and replayed."""
