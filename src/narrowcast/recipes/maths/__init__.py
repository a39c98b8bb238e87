"""Do the arithmetic of quantization in pure NumPy. Nothing here knows about graphs."""
