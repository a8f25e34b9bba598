"""Compiles a checkpoint, with all that surrounds its model, into a pipeline."""
