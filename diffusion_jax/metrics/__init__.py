"""Each metric as a function of arrays. Nothing here knows of a file or a run."""
