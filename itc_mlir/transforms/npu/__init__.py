"""Passes that fit a model to an NPU. None is part of the default pipeline."""
