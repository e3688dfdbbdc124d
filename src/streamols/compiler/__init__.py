"""What kernels are written in. Start at jit.py, which has the decorators and the compile policy.

macros.py lets plain Python emit machine instructions; vectors.py, double_double.py and grids.py define with it the
numbers and the views of memory that kernels use. cache.py keeps compiled kernels, for the level in processor.py.
"""
