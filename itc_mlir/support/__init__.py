"""What every stage needs: errors, files, limits, progress, sizes, targets and the disk cache."""
