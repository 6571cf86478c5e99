"""The commands that `sparrow` hands to Python: train, actor and demo."""
