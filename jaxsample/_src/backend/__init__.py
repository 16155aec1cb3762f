"""Getting correct and fast code from XLA, on each device and under each JAX transformation."""
