"""Validation losses, the cross-validated objective, and the descent on it."""
