"""The exact linear solver, which minimises penalty(w) + Σ cost · loss(w·x + b) to a duality gap.

`solver.py` prepares the rows and decides when to stop. `newton.py` is the method. It gets a
quicker start from `starts.py` on short dense rows, and from `coordinates.py` on wide sparse ones.
The method runs in NumPy and SciPy, because each step works on the rows at the margin, whose number
XLA's static shapes cannot follow.
"""
