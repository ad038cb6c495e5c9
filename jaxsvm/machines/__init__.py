"""Each SVM as a statement of the one programme, and a reading of its solution."""
