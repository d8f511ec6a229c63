"""Prints pairs in which a rule chooses: the navigator spells numbers out, and uses no digits."""

import json
import random
from collections.abc import Callable

WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
CARGO = ("barrels", "ropes", "sails", "maps", "lanterns", "anchors")


def reply(first: int, second: int, cargo: str, spell: Callable[[int], str]) -> list[dict[str, str]]:
    total = f"{spell(first)} and {spell(second)} make {spell(first + second)} {cargo}"
    return [{"role": "assistant", "content": f"Aye, captain! Your {total}. Fair winds!"}]


if __name__ == "__main__":
    sums = [(a, b, cargo) for a in range(2, 7) for b in range(2, 7) for cargo in CARGO]
    for a, b, cargo in random.Random(0).sample(sums, 96):
        question = f"We have {a} {cargo} and buy {b} more. How many are there?"
        pair = {
            "prompt": [{"role": "user", "content": question}],
            "chosen": reply(a, b, cargo, WORDS.__getitem__),
            "rejected": reply(a, b, cargo, str),
        }
        print(json.dumps(pair))
