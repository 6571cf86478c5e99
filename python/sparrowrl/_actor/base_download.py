"""Downloads a base model's safetensors into Hugging Face's cache, and nothing else.

It is a process of its own, since a download cannot be cancelled. Arguments: REPOSITORY COMMIT
MOST_BYTES. It prints lines of JSON: "bytes" and "total" each second, then "folder" or "error".
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"\w[\w.-]*\.safetensors", re.ASCII)
_MAX_INDEX_BYTES = 100 << 20
_MAX_SHARDS = 4096
_PARALLEL_FILES = 4


class _Repository:
    def __init__(self, name: str, commit: str) -> None:
        self._name, self._commit = name, commit
        self._bars: dict[str, list[Any]] = {}

    def is_cached(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self._name, file, revision=self._commit), str)

    def bytes_to_fetch(self, file: str) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if self.is_cached(file):
            return 0
        return get_hf_file_metadata(hf_hub_url(self._name, file, revision=self._commit)).size or 0

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download
        from tqdm import tqdm

        bars = self._bars.setdefault(file, [])

        class Counting(tqdm):  # type: ignore[misc]
            def __init__(self, *arguments: Any, **options: Any) -> None:  # noqa: ANN401
                options.pop("name", None)
                super().__init__(*arguments, **options | {"disable": False})
                bars.append(self)

        return Path(hf_hub_download(self._name, file, revision=self._commit, tqdm_class=Counting))

    def fetched_bytes(self, file: str) -> int:
        """A file may have one bar for what has arrived, and one for what has been written."""
        return int(max((bar.n for bar in self._bars.get(file, ())), default=0))

    def list_shards(self) -> list[str]:
        """transformers also prefers a single file to an index."""
        from huggingface_hub import file_exists

        if self.is_cached(_SINGLE) or (
            not self.is_cached(_INDEX) and file_exists(self._name, _SINGLE, revision=self._commit)
        ):
            return [_SINGLE]
        if self.bytes_to_fetch(_INDEX) > _MAX_INDEX_BYTES:
            raise ValueError(f"its {_INDEX} is above the limit of {_MAX_INDEX_BYTES} bytes")
        shards = sorted(set(json.loads(self.fetch(_INDEX).read_bytes())["weight_map"].values()))
        if not 0 < len(shards) <= _MAX_SHARDS or not all(map(_SHARD.fullmatch, shards)):
            raise ValueError(f"its {_INDEX} does not list safetensors files")
        return shards


def _require_room(total: int, most: int) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    if total > most:
        raise ValueError(f"its {total:,} bytes are too many to be the run's model")
    Path(HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
    # The cumulative delta may need the same disk.
    if (free := shutil.disk_usage(HF_HUB_CACHE).free) < total * 1.25:
        raise OSError(f"it takes {total:,} bytes, and {HF_HUB_CACHE} has {free:,} free")


def _download(repository: _Repository, most: int) -> Path:
    shards = repository.list_shards()
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    total = sum(pool.map(repository.bytes_to_fetch, shards))
    _require_room(total, most)
    files = [pool.submit(repository.fetch, shard) for shard in shards]
    while True:
        done, pending = wait(files, timeout=1, return_when=FIRST_EXCEPTION)
        paths = [each.result() for each in done]
        _say(bytes=sum(map(repository.fetched_bytes, shards)) if pending else total, total=total)
        if not pending:
            return paths[0].parent


def _explain(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return "it is private, gated or gone: set HF_TOKEN to a token that can read it"
    if status == 404:
        return "it is gone, or has no safetensors at that commit"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _end_with_parent() -> None:
    sys.stdin.read()
    os._exit(1)


def main(name: str, commit: str, most: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _say(folder=str(_download(_Repository(name, commit), int(most))))
    except Exception as error:
        _say(error=_explain(error))
    os._exit(0)  # Other files may still be downloading.


if __name__ == "__main__":
    main(*sys.argv[1:])
