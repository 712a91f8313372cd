"""Ways into the kernels from frameworks. Each module names the extra that it needs."""
