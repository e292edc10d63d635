"""The Flax networks. Layer names are part of the checkpoint format."""
