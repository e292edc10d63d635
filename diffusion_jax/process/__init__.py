"""The mathematics of diffusion. Nothing here knows of a network, a file or a config."""
