"""Where a model's time goes, kernel by kernel."""
