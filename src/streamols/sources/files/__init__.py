"""Files and pipes: finding them, and reading each format as frames of cells."""
