"""Low-bit formats and their products."""
