"""Sessions as Jupyter kernels."""
