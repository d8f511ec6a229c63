"""Real models from the hub."""

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError


def download(name, *patterns):
    """The model's folder. A failure fails the test, unless HF_HUB_OFFLINE declares it expected."""
    try:
        return snapshot_download(name, allow_patterns=list(patterns))
    except LocalEntryNotFoundError:
        if constants.HF_HUB_OFFLINE:
            pytest.skip(f"{name} is not in the cache, and HF_HUB_OFFLINE is set")
        raise
