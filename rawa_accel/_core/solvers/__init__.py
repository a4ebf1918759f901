"""Solvers for (K + diag(λ/w))·C = S. `base` defines their interface and `planner` selects them."""
