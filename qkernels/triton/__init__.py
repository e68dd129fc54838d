"""The `triton` backend. With TRITON_INTERPRET=1 set before Triton is imported, it runs on CPU tensors."""
