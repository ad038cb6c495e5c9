"""The exact linear solver, in NumPy and SciPy.

Each step works on the few rows that are on the margin, which XLA's static shapes cannot follow.
"""
