"""What goes to and comes from disk: checkpoints, exports, fits and samples."""
