"""CPU kernels: float32 activations, explicit vectors, one parallel loop over the cores."""
