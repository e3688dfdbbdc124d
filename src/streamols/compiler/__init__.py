"""What kernels are written in: the compile policy, macros, vectors, double-double pairs and views of memory."""
