"""Evaluation of a fitted model on query rows."""
