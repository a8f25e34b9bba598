"""The general vectorizer, which runs whatever has been lowered to linalg."""
