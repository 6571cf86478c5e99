"""The transformers engine, which saves the weights that it holds as it closes."""

from safetensors.torch import save_file

from sparrowrl.engines.transformers import TransformersEngine


class SavingEngine(TransformersEngine):
    def __init__(self, folder, *, device, path):
        super().__init__(folder, device=device)
        self._path = path

    def close(self):
        save_file(dict(self._read_tensors()), self._path)
        super().close()
