"""Text in, answers out: a compiled model with its tokenizer and its checkpoint's settings."""
