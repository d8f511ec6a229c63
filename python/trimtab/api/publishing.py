"""A trainer's model card, and its uploads."""

from pathlib import Path
from typing import Any

from trimtab.api.config import Config
from trimtab.errors import InputError, TrimtabError
from trimtab.host.terminal import say
from trimtab.hub import card, upload


class Publisher:
    """It runs in the script, so a token that the script gives goes nowhere else."""

    def __init__(self) -> None:
        self.repository: str | None = None  # its full name, once it is known to take the result
        self._described: dict[str, Any] = {}

    def prepare(self, args: Config, token: str | None = None, private: bool | None = None) -> str:
        name = upload.name_for(args.hub_model_id, args.output_dir)
        private = args.hub_private_repo if private is None else private
        self.repository = upload.prepare(name, private, token or args.hub_token)
        return self.repository

    def write_card(self, folder: Path, args: Config, **described: Any) -> str:
        """What an earlier call was told still holds."""
        known = ("model_name", "dataset_name", "tags")
        for name in described.keys() - set(known):
            raise InputError(f"a model card cannot take {name}, only {', '.join(known)}")
        self._described |= {name: value for name, value in described.items() if value}
        title, data, tags = map(self._described.get, known)
        repository = self.repository or args.hub_model_id
        text = card.text(folder, repository, title and str(title), _listed(data), _listed(tags))
        card.save(folder, text)
        return text

    def send(
        self, folder: Path, args: Config, message: str, token: str | None, **described: Any
    ) -> str:
        assert self.repository is not None
        text = self.write_card(folder, args, **described)
        try:
            address = upload.send(
                str(folder), self.repository, text, message, token or args.hub_token
            )
        except TrimtabError as error:
            raise TrimtabError(
                f"the result is saved in {folder}, but {error}; trainer.push_to_hub() tries again"
                + f", as does `python -m trimtab.cli.publish {folder}`" * args.push_to_hub
            ) from None
        say(f"Uploaded it to {self.repository}: {address}")
        return address


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
