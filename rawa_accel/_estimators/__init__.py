"""The scikit-learn estimators and the three stages: they check input, and call the core."""
