"""Training: a state, a pure step, and the host loop around them."""
