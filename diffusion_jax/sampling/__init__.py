"""Samplers and the one loop that runs them. They see a denoiser, never a network."""
