"""The SGLang engine's parts. core.py runs in a process of its own, and loader.py in each worker."""
