"""A network as a graph of wide signals, and the steps that compute its kernels."""
