"""An adapter_config.json that is sloppy or hostile."""

import pytest

from reference import load, make_adapter
from support import column, edit_json

pytestmark = pytest.mark.real_children

ENDLESS = "(.*.*)*x"


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"target_modules": ENDLESS}, "target_modules: '(.*.*)*x' takes more than 3 s"),
        ({"rank_pattern": {"q_proj": 5, ENDLESS: 2}}, "rank_pattern: 'q_proj', '(.*.*)*x' takes"),
        ({"exclude_modules": "(q"}, "exclude_modules: '(q' is not a valid pattern"),
        ({"alpha_pattern": {"a{99999999999}": 2}}, "alpha_pattern: 'a{99999999999}' is not a"),
        ({"target_modules": ["q_proj", 3]}, "target_modules is ['q_proj', 3]; expected a list"),
        ({"use_rslora": "false"}, "use_rslora is 'false'; expected true or false"),
        ({"r": None}, "r is None; expected a whole number"),
        ({"lora_alpha": float("nan")}, "lora_alpha is nan; expected a number"),
        ({"rank_pattern": [4]}, "rank_pattern is [4]; expected an object"),
        ({"layers_to_transform": "0"}, "layers_to_transform is '0'; expected a layer's number"),
        ({"bias": []}, "bias is []; expected none"),
        ({"trainable_token_indices": 3}, "trainable_token_indices must list token ids"),
        ({"use_dora": "x" * 10**6}, "xxx...xxx"),
        ({"target_modules": ["x" * 2**24]}, "is larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_adapter_config(trimtab, job, tmp_path, stored, expected):
    adapter = make_adapter(job["model_name_or_path"], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **stored)
    job["adapter_name_or_path"] = adapter
    trimtab.refuses("train", job, "adapter_config.json", expected)


def test_numbers_in_quotes_are_saved_as_peft_needs_them(trimtab, job, tmp_path):
    adapter = make_adapter(job["model_name_or_path"], tmp_path / "adapter")
    expected = column(trimtab.train(job, adapter_name_or_path=adapter), "loss")
    edit_json(adapter / "adapter_config.json", r="5", lora_alpha="12", lora_dropout="0")
    out = trimtab.train(job, adapter_name_or_path=adapter, output_dir=tmp_path / "quoted")
    assert column(out, "loss") == expected
    assert load(job["model_name_or_path"], out).peft_config["default"].lora_alpha == 12
