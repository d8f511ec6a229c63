"""What an adapter trains beside its factors, by PEFT's rules: whole modules, and tokens' rows."""

from dataclasses import dataclass
from typing import Any

from trimtab.engine import engine
from trimtab.errors import InputError, suggestion
from trimtab.host.terminal import notice
from trimtab.hub.module_names import suffixes

MOST_WORDS = 2**22


@dataclass(frozen=True)
class Extras:
    saved_modules: list[str]
    tokens: list[int]
    token_modules: list[str]

    def trains_rows(self, model: engine.Model, tokens: list[int]) -> bool:
        """Whether the embedding's rows of these tokens train."""
        embedding = model.embedding_module
        in_rows = embedding in self.token_modules and set(tokens) <= set(self.tokens)
        return not tokens or in_rows or embedding in self.saved_modules


def word_tables(model: engine.Model) -> tuple[str, str]:
    """The embedding and the head."""
    return model.embedding_module, model.linear_modules[-1]


def _modules(model: engine.Model) -> list[str]:
    """With a tied head, which has no parameters of its own."""
    return list(dict.fromkeys([*model.modules, *word_tables(model)]))


def saved_by(names: list[str] | None, model: engine.Model) -> list[str]:
    """A name is a dotted suffix of a module, or of one that contains it."""
    wanted = set(names or ())

    def is_saved(module: str) -> bool:
        parent = module.rpartition(".")[0]
        return not wanted.isdisjoint(suffixes(module)) or (bool(parent) and is_saved(parent))

    return list(filter(is_saved, _modules(model)))


def check_saved(names: list[str], model: engine.Model) -> None:
    for name in names:
        if not saved_by([name], model):
            known = list(dict.fromkeys(module.rpartition(".")[2] for module in _modules(model)))
            advice = suggestion(name, known, f"they are {', '.join(known)}")
            raise InputError(f"lora_modules_to_save: {name} names no module; {advice}")


def for_tokens(
    tokens: list[int], names: list[str] | None, model: engine.Model, tied: bool
) -> dict[str, Any]:
    """The keys of adapter_config.json under which the tokens are both read and predicted."""
    embedding, head = word_tables(model)
    tables = [table for table in (embedding, head) if table not in saved_by(names, model)]
    if not (tokens and tables):
        return {}
    if tied and head not in tables:
        notice(
            f"{embedding} trains whole too: PEFT cannot load token rows beside a saved tied head"
        )
        return {"modules_to_save": [*(names or ()), embedding]}
    if tied:  # PEFT lets the head follow the embedding
        tables = tables[:1]
    return {"trainable_token_indices": {table.rpartition(".")[2]: tokens for table in tables}}


def read_extras(peft_config: dict[str, Any], model: engine.Model, tied: bool) -> Extras:
    """Raises ValueError for what the config cannot mean."""
    names = peft_config.get("modules_to_save") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError("modules_to_save must be a list of names")
    saved = saved_by(names, model)
    embedding, head = word_tables(model)
    indices = peft_config.get("trainable_token_indices") or {}
    by_name = indices if isinstance(indices, dict) else {embedding: indices}
    by_table = {_table(name, model): _ids(ids) for name, ids in by_name.items()}
    tokens = next(iter(by_table.values()), [])
    if any(ids != tokens for ids in by_table.values()):
        raise ValueError("trainable_token_indices must list the same ids for embedding and head")
    if both := [table for table in by_table if table in saved]:
        raise ValueError(f"{both[0]} is in both modules_to_save and trainable_token_indices")
    if tied and list(by_table) == [head] and embedding not in saved:
        raise ValueError("trainable_token_indices names a tied head without the embedding")
    return Extras(saved, tokens, list(by_table))


def _table(name: str, model: engine.Model) -> str:
    for table in word_tables(model):
        if f".{table}".endswith(f".{name}"):
            return table
    raise ValueError(
        f"trainable_token_indices names {name[:100]}, which is neither embedding nor head"
    )


def _ids(ids: Any) -> list[int]:
    valid = isinstance(ids, list) and all(type(i) is int and 0 <= i < MOST_WORDS for i in ids)
    if not (valid and ids and len(set(ids)) == len(ids)):
        raise ValueError("trainable_token_indices must list token ids, each once")
    return list(ids)
