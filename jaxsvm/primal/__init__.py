"""Objectives in w and b: the optax trainer, and the exact linear solver."""
