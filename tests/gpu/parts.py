"""The parts in their order, each with its share of the time. NAME is the tests in part_NAME.py."""

# Time that a part leaves goes to those after it, so the short ones come first.
SHARES = {"weights": 4, "fsdp2": 4, "fp8": 3, "job": 7, "timing": 7}
# In seconds, for a wait within a part. The part's own limit normally comes first.
PATIENCE = 3600
