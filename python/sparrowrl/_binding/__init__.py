"""The C library, through ctypes."""
