"""The stochastic trainer: objectives in w and b, descended by optax a batch at a time."""
