"""Flash attention for every pattern that cuDNN is not given.

A program owns a tile of one sequence's queries, or of its keys, and walks over the blocks of the other side that the
tile can see. Blocks that lie wholly inside the sequence and the window have a loop of their own, with no masks.
Lengths are read on the device, and nothing is summed with atomics.
"""
