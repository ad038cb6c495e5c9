"""scikit-learn estimators: input checks, labels, padding, progress and warnings."""
