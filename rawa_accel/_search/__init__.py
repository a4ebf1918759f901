"""The hyperparameter search of `RaWaClassifierCV`.

`strategy` chooses which points of the `grid` to score, and ranks them. `evaluator` computes every
fold's held-out scores with `fold_solvers`, and `scoring` turns them into metrics.
"""
