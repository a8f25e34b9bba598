"""Where a model's time goes, where its accuracy goes, and how to trade one for the other."""
