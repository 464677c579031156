"""Runs of tokens that set off the faults of `faulty_kernels`."""

SLOW, CRASH, HANG, NAN = ([token] * 6 for token in (396, 397, 398, 399))
