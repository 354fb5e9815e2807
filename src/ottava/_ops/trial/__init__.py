"""The checks that a trial runs: small calls of each kernel, compared with their references. See `_trials.py`."""
