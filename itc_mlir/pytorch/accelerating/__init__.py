"""`itc.accelerate`: a stand-in for a model, whose modules run as native code."""
