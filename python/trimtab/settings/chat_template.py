"""A chat template that is given: as text, as a file or, as in TRL, as another tokenizer."""

from dataclasses import replace
from pathlib import Path

from trimtab import hub
from trimtab.errors import InputError
from trimtab.host import child
from trimtab.host.files import read_json_object, read_text
from trimtab.hub import auto_tokenizer
from trimtab.settings.config import SFTConfig
from trimtab.settings.values import LARGEST_TEMPLATE

_CONFIG = "tokenizer_config.json"


def given_template(config: SFTConfig) -> str | None:
    path = config.chat_template_path
    return read_template(path) if path else config.chat_template


def template_name(config: SFTConfig) -> str:
    """What messages call the one in use."""
    owner = config.chat_template_path or config.model_name_or_path
    return "chat_template" if config.chat_template else f"the chat template of {owner}"


def read_template_file(path: Path) -> str:
    return read_text(path, LARGEST_TEMPLATE)


def read_template(name: str) -> str:
    path = Path(name)
    if path.name != _CONFIG:
        return read_template_file(path)
    template = read_json_object(path).get("chat_template") or hub.processor_template(path.parent)
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    if not isinstance(template, str):
        raise InputError(f"{path.parent} has no chat template; give chat_template_path another")
    return template


def with_borrowed_template(config: SFTConfig) -> SFTConfig:
    """A tokenizer's name becomes its template's file, its end token and its added tokens."""
    name = config.chat_template_path
    if name is None or Path(name).is_file() or name.endswith((".jinja", ".j2")):
        return config
    try:
        source = hub.Repository.open(name, None, [_CONFIG, *hub.TOKENIZER_FILES]).folder
    except InputError as error:
        raise InputError(f"chat_template_path is no Jinja file or tokenizer: {error}") from None
    file = source / (
        "chat_template.jinja" if (source / "chat_template.jinja").exists() else _CONFIG
    )
    read_template(str(file))
    own = hub.open_model(str(config.model_name_or_path), config.model_revision, tokenizer=True)
    end_token, lacking = child.call(compare, str(source), str(own.folder))
    tokens = list(dict.fromkeys([*lacking, *(config.additional_special_tokens or ())]))
    return replace(
        config,
        chat_template_path=str(file),
        eos_token=config.eos_token or end_token,
        additional_special_tokens=tokens or None,
    )


def compare(source: str, own: str) -> tuple[str | None, list[str]]:
    """The source's end token, and its added tokens that the model's lacks. Runs in a child."""
    theirs = auto_tokenizer.load(Path(source), source)
    known = auto_tokenizer.load(Path(own), own).get_vocab()
    added = (token.content for _, token in sorted(theirs.added_tokens_decoder.items()))
    return theirs.eos_token, [token for token in added if token not in known]
