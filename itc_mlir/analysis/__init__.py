"""Tools to profile a model, find where it loses accuracy, and tune its quantization recipe."""
