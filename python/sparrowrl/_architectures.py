"""Which transformers class a config stands for, and the tensors that it has no place for."""

import re
from typing import Any

import transformers

# Old checkpoints saved these, and every model computes them now.
_COMPUTED = re.compile(
    r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention|crossattention)\.bias)$"
)


def auto_class(config: Any) -> Any:  # noqa: ANN401
    """A model that also sees images is kept whole, though it is given only text."""
    whole: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if whole is not None and whole.__name__ in (config.architectures or [whole.__name__]):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def is_passed_over(model: Any, name: str) -> bool:  # noqa: ANN401
    """Whether transformers leaves this tensor of a checkpoint unread, as it does an MTP head's."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(each, name) for each in patterns) and not _COMPUTED.search(name)
