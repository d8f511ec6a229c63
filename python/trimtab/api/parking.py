"""Takes a script's model off its GPUs while the ranks need them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def parked(models: list[Any]) -> Iterator[None]:
    """The tensors keep their identity, so ties, hooks and the script's references stay valid.

    `model.to` would not do: Accelerate refuses it for some device maps, and it forgets them.
    """
    torch = sys.modules.get("torch")  # which a script that names its model need not import
    homes = [(t, home) for t in _tensors(models) if (home := _card_of(t))] if torch else []
    try:
        _move([(tensor, "cpu") for tensor, _ in homes])
        if torch:
            torch.cuda.empty_cache()  # also of a model that the script has deleted
        yield
    finally:
        _move([(tensor, home) for tensor, home in homes if _card_of(tensor) is None])


def _card_of(tensor: Any) -> Any:
    return tensor.device if tensor.is_cuda else None


def _copy(tensor: Any, device: Any) -> Any:
    return tensor.to(device)


def _move(moves: list[tuple[Any, Any]]) -> None:
    """Tensors that are one view of one memory stay so. Each is freed before the next is copied."""
    alike: dict[Any, list[Any]] = {}
    for tensor, device in moves:
        key = (
            device,
            tensor.device,
            tensor.data_ptr(),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
        )
        alike.setdefault(key, []).append(tensor)
    for (device, *_), tensors in alike.items():
        moved = _copy(tensors[0].data, device)
        for tensor in tensors:
            tensor.data = moved


def _tensors(models: list[Any]) -> list[Any]:
    """With gradients, bitsandbytes' scales, and the tied weights that Accelerate's hooks hold."""
    import torch

    found: dict[int, Any] = {}

    def visit(value: Any) -> None:
        if id(value) in found:
            return
        if isinstance(value, torch.Tensor):
            inner = [value.grad if value.is_leaf else None, *vars(value).values()]
        elif isinstance(value, dict | list | tuple):
            inner = list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, torch.nn.Module) or type(value).__name__.endswith(
            ("QuantState", "Hook")
        ):
            inner = list(vars(value).values())
        else:
            return
        found[id(value)] = value
        for each in inner:
            visit(each)

    visit(models)
    return [value for value in found.values() if isinstance(value, torch.Tensor)]
