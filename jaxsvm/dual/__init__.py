"""One quadratic programme: its statement, its Gram matrix, its solver and its derivative."""
