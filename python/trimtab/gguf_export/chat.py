"""Sample conversations, by which a chat template is observed."""

from trimtab.data.rows import RowError
from trimtab.data.tokenizer import Tokenizer

SYSTEM = "Qsys0 keep it short"
TURNS = ("Qusr1 name 12 things", "Qbot2 sky and sea", "Qusr3 more", "Qbot4 no more", "Qusr5 why")


def render(tokenizer: Tokenizer, turns: int, system: bool = False) -> str | None:
    """The prompt after so many turns, unless the template refuses them."""
    messages = [{"role": "system", "content": SYSTEM}] * system + [
        {"role": "assistant" if i % 2 else "user", "content": text}
        for i, text in enumerate(TURNS[:turns])
    ]
    try:
        return tokenizer.render(list(messages), True, {})
    except RowError:
        return None
