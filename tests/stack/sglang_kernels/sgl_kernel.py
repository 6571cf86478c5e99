"""Stands in for SGLang's compiled kernels, which it imports but does not call on this path."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is only a stand-in")

    return missing
