"""The featurizers' base class, and the features that need no neural network."""
