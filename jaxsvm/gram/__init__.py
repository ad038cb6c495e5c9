"""How the Gram matrix K of a kernel on some rows is computed and cached."""
