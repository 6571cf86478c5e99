"""The built-in engines. Each needs its own extra."""
