"""Building `itc` graphs with NumPy-like operators. Every front end uses this; none is imported."""
