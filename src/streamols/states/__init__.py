"""What has been learned, as values that merge."""
