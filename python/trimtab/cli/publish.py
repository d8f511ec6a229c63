"""push_to_hub on the command line. `python -m trimtab.cli.publish FOLDER` repeats an upload."""

import shlex
import sys
from pathlib import Path

from trimtab.errors import Failure, InputError, TrimtabError
from trimtab.host import child
from trimtab.host.terminal import say, warn
from trimtab.hub import WEIGHT_ENTRIES, card, upload
from trimtab.hub.provenance import run_settings
from trimtab.settings.config import SFTConfig


def prepare(config: SFTConfig) -> str:
    """The repository's full name, once it is known to take the result."""
    name = upload.name_for(config.hub_model_id, config.output_dir)
    return str(child.call(upload.prepare, name, config.hub_private_repo))


def send(folder: Path, repository: str) -> None:
    card.save(folder, text := card.text(folder, repository))
    try:
        address = child.call(upload.send, str(folder), repository, text, "End of training")
    except TrimtabError as error:
        raise TrimtabError(
            f"the result is saved in {folder}, but {error}; to upload it later, run "
            f"`python -m trimtab.cli.publish {shlex.quote(str(folder))}`"
        ) from None
    say(f"Uploaded it to {repository}: {address}")


def again(arguments: list[str]) -> None:
    if len(arguments) != 1:
        raise InputError("give one folder, the output_dir of a run with push_to_hub")
    settings = run_settings(folder := Path(arguments[0]))
    if not (settings.get("push_to_hub") and any((folder / n).exists() for n in WEIGHT_ENTRIES)):
        raise InputError(f"{folder} holds no result of a run with push_to_hub; give its output_dir")
    names = ("hub_model_id", "hub_private_repo", "output_dir")
    send(folder, prepare(SFTConfig(**{name: settings[name] for name in names})))


if __name__ == "__main__":
    try:
        again(sys.argv[1:])
    except (Exception, KeyboardInterrupt) as error:
        failure = Failure.of(error)
        warn("error", failure.message)
        sys.exit(failure.status)
