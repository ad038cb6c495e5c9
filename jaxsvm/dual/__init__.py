"""One quadratic program (QP): its data, its Gram matrix, its solver and its derivative."""
