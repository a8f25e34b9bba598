"""Where two versions of a model differ, and which layer or pass is at fault."""
