"""The forms in which a weight can be held, and the one interface through which the blocks use them."""
