"""What goes to disk: checkpoints and samples."""
