"""Kernels on strings and on trees, whose rows are text that has been encoded as integers."""
