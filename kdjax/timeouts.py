"""Keeps huggingface_hub's timeouts within the range that a socket accepts."""

import os
import sys

MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def cap_hub_timeouts() -> None:
    """Lowers each Hub timeout that exceeds `MAX_TIMEOUT_SECONDS`, as it may overflow.

    transformers, timm and datasets all send their requests through huggingface_hub.
    """
    # huggingface_hub reads the variables once, on import, which may be before or after this call.
    constants = sys.modules.get("huggingface_hub.constants")
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > MAX_TIMEOUT_SECONDS:
            os.environ[name] = str(MAX_TIMEOUT_SECONDS)
        if constants is not None:
            setattr(constants, name, min(getattr(constants, name), MAX_TIMEOUT_SECONDS))
