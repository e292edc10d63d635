"""Training data: every source becomes one array of uint8 images, read by index."""
