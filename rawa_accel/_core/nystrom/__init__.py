"""The Nyström model, which replaces K by its low-rank approximation on landmarks Z.

Notation: n rows X with weights W, r landmarks, m classes, k = k(X, Z), L·Lᵀ = k(Z, Z), and the
features Φ = k·L⁻ᵀ, so that K ≈ Φ·Φᵀ. Start at `fit`.
"""
