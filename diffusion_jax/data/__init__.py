"""Training data: every source becomes one array that is read by index. Nothing here imports JAX."""
