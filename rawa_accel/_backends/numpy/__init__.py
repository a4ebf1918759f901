"""The NumPy backend: in-place BLAS and loops that are compiled at run time."""
