"""The stochastic trainer, which descends ½‖w‖² + C Σ weight · loss by optax, a batch at a time.

`trainer.py` has the one step. `fit.py` scans it over the epochs as a pure function, and `stream.py`
drives it from the host for the estimators. `scaling.py` suits the step sizes to the data.
"""
