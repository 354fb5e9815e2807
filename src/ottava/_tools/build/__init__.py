"""`ottava kernels build`: find the instances that a model needs, and compile them without a GPU."""
