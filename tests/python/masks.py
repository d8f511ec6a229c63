"""trimtab's dropout masks, worked out from their definition, for autograd to differentiate."""

import torch


def _mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _words(keys, channels):
    low, high = keys.split(1, dim=-1)
    bits = (channels * 0x9E3779B9 + low) % 2**32 ^ high
    bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
    return (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32


def _row_key(seed, step, row):
    return _mix(_mix(_mix(_mix(seed) + 1) ^ _mix(step)) ^ _mix(row))


def _token_keys(row_key, length):
    keys = [_mix(row_key ^ _mix(position)) for position in range(length)]
    return torch.tensor([(key % 2**32, key >> 32) for key in keys])


class KnownNoise:
    """Stands in for `uniform_`, with which Transformers draws NEFTune's noise."""

    def __init__(self, seed, monkeypatch):
        self._seed, self._row_key = seed, 0
        monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, *bounds: self._noise(x, *bounds))

    def start_row(self, step, row):
        self._row_key = _row_key(self._seed, step, row)

    def _noise(self, x, low, high):
        words = _words(_token_keys(self._row_key, x.shape[-2]), 2**30 + torch.arange(x.shape[-1]))
        return low + (high - low) * (words >> 8) / 2**24


class KnownMasks:
    """Stands in for `torch.nn.functional.dropout` in a model of Transformers or PEFT.

    The model says where, and how much, is dropped. It needs eager attention, and a probability
    above zero wherever an adapter could be.
    """

    def __init__(self, model, seed, monkeypatch):
        self._seed, self._row_key, self._channel, self._lora_channel = seed, 0, 0, None
        monkeypatch.setattr(torch.nn.functional, "dropout", self._dropout)
        channel = 0
        for module in model.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout["default"].register_forward_pre_hook(
                    lambda *_, first=channel: setattr(self, "_lora_channel", first)
                )
                channel += module.in_features
        self._hidden = model.config.hidden_size
        # The other families have a dropout in attention only.
        self._skips = model.config.model_type not in ("gpt2", "gpt_neox")

    def start_row(self, step, row):
        self._row_key = _row_key(self._seed, step, row)
        self._channel = 2**31 + self._skips * self._hidden

    def _channels(self, count):
        if self._lora_channel is not None:
            first, self._lora_channel = self._lora_channel, None
        else:
            first = self._channel
            self._channel += count + self._skips * 2 * self._hidden
        return torch.arange(first, first + count)

    def _dropout(self, x, p, training, inplace=False):
        if not training:
            return x
        keys = _token_keys(self._row_key, x.shape[-2])
        if x.ndim == 4:  # attention's weights: each head has a key, and positions for channels
            keys = _words(keys, self._channels(2 * x.shape[1])).unflatten(1, (-1, 2))
            words = _words(keys.transpose(0, 1), torch.arange(x.shape[-1]))
        else:
            words = _words(keys, self._channels(x.shape[-1]))
        return x * (words >> 8 >= int(torch.tensor(float(p)) * 2**24)) / (1 - p)
