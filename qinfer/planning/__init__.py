"""Whether a model fits, and who holds what. All of it is arithmetic: no weight is read, and no GPU is needed."""
