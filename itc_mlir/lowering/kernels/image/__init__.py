"""Layers that slide a window over channels-last images, alone or in chains."""
