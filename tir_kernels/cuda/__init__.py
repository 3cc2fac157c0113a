"""CUDA kernels for sm_80 and up, written at thread level."""
