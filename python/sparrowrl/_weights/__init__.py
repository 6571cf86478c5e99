"""Reads PyTorch weights as the tensors of the checkpoint that they would be saved as."""

from sparrowrl._weights.models import Entry, serving_dtypes, serving_tensors
from sparrowrl._weights.reader import Reader, Tensors, Weights
from sparrowrl._weights.wrappers import unwrap

__all__ = ["Entry", "Reader", "Tensors", "Weights", "serving_dtypes", "serving_tensors", "unwrap"]
