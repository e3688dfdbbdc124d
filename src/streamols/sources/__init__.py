"""Where rows come from: files, pipes, frames and engines. Each module imports its own library."""
