"""Patches an engine's weights in place, in whichever processes hold them. vLLM and SGLang share it.

The process that has the update runs a Stager, and each of the engine's workers runs an Applier.
"""
