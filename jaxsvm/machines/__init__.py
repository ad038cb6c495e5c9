"""Each SVM as a function that builds its QP, and a machine class that reads the solution."""
