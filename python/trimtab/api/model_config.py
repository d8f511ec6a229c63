"""TRL's ModelConfig, with two names that it has dropped and that many recipes still read."""

from dataclasses import dataclass
from typing import ClassVar

from trimtab.api.from_trl import take


@dataclass
class ModelConfig(take("ModelConfig")):  # type: ignore[misc]
    torch_dtype: str | None = None
    trust_remote_code: ClassVar[bool] = False  # its flag is that of the trainer's config

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype: str | None = self.torch_dtype or self.dtype
        self.torch_dtype = self.dtype
