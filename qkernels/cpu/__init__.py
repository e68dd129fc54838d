"""The `cpu` backend: C kernels, built when qinfer is installed, for the vector instructions that the processor has."""
