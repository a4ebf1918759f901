"""The CUDA kernels of the CuPy backend, and the code that launches and feeds them."""
