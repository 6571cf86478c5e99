"""Works out which Hugging Face repository, at which commit, a model was loaded from."""

from __future__ import annotations

import re
from pathlib import Path

from sparrowrl._binding.library import to_text
from sparrowrl._errors import InvalidError

_CACHED = re.compile(r".*/models--([\w.-]+)/snapshots/([0-9a-f]{40})", re.ASCII)


def base_of(model: object) -> str | None:
    """Gives "OWNER/NAME@COMMIT" for a model that was loaded by name, or from the cache."""
    import torch

    from sparrowrl._weights import unwrap

    bare = unwrap(model) if isinstance(model, torch.nn.Module) else None
    return base_named(str(getattr(bare, "name_or_path", None) or ""), getattr(bare, "config", None))


def base_named(source: str, config: object) -> str | None:
    folder = Path(source) if source and Path(source).is_dir() else _find_in_cache(source, config)
    found = _CACHED.fullmatch(folder.absolute().as_posix()) if folder else None
    return f"{found[1].replace('--', '/')}@{found[2]}" if found else None


def base_options(base: str | bool, model: object, step: int) -> dict[str, bytes | None]:
    """The client's options. A trainer that resumes does not have its base's weights."""
    named = base_of(model) if base is True and step == 0 else base
    if not isinstance(named, str):
        return {}
    repository, at, revision = named.partition("@")
    if not at:
        raise InvalidError(f'base is "OWNER/NAME@COMMIT", True or False, not {base!r}')
    return {"base_repository": to_text(repository), "base_revision": to_text(revision)}


def _find_in_cache(name: str, config: object) -> Path | None:
    if not name:
        return None
    from huggingface_hub import try_to_load_from_cache

    # Newer releases of transformers do not record the commit, which leaves the main branch's.
    commit = getattr(config, "_commit_hash", None)
    try:
        found = try_to_load_from_cache(name, "config.json", revision=commit)
    except ValueError:  # It is no repository's name.
        return None
    return Path(found).parent if isinstance(found, str) else None
