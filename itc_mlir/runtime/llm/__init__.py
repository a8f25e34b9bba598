"""The generation engine: a language model's steps on a paged key-value cache."""
