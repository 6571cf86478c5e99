"""An engine that runs SGLang."""

import os
from typing import Any

from sparrowrl.engines._hosted.engine import HostedEngine
from sparrowrl.engines._sglang.options import check_options

__all__ = ["SglangEngine"]


class SglangEngine(HostedEngine):
    """Built from a folder of config and tokenizer files; the weights come with the first update.

    `options` are SGLang's server arguments, such as tp_size. `capacity` is how many jobs to hold at
    once: by default, as many groups of 8 as SGLang runs, up to 128.
    """

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:  # noqa: ANN401
        check_options(options)
        super().__init__("sglang", folder, options)
