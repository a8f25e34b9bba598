"""Attention over a sequence or a cache, and the ops around it."""
