"""No secret reaches an output, and no invisible character a terminal."""

import json
import sys
import unicodedata
from pathlib import Path

import pytest

from configs import refusal
from support import read_json, write_rows
from trimtab import InputError, SFTConfig
from trimtab.errors import Failure
from trimtab.safe_text import plain, without_credentials

pytestmark = pytest.mark.real_children

SECRET = "s3cr3tvalue"
HUB_TOKEN = "hf_" + SECRET * 3
DEEPSPEED = {
    "comet": {"enabled": False, "api_key": SECRET, "workspace": {"under_any_name": SECRET}},
    "aio": {"block_size": 1024, "note": SECRET},
    "zero_optimization": {"stage": 1, "leaf_module": {"classes": [SECRET]}},
}


def test_no_output_of_a_run_holds_a_secret(trimtab, job, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(DEEPSPEED))
    job |= {"deepspeed": tmp_path / "ds.json", "run_name": f"from https://me:{SECRET}@host/x"}
    out = job["output_dir"]
    outcomes = [
        trimtab.ok("train", **job, save_steps=3),
        trimtab.ok("report", out),
        trimtab.ok("plan", "--json", config=out / "training_config.json", html=out / "plan.html"),
    ]
    assert read_json(out / "training_config.json")["deepspeed"]["zero_optimization"]["stage"] == 1
    assert SECRET not in str(outcomes)
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {"report.html", "plan.html", "manifest.json"} <= {path.name for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_a_scripts_settings_hold_none():
    for given in (DEEPSPEED, json.dumps(DEEPSPEED)):
        args = SFTConfig(deepspeed=given, run_name=HUB_TOKEN)
        assert args.deepspeed["comet"] == {"enabled": False}
        assert SECRET not in f"{args} {vars(args)} {args.entries()}"
    args = SFTConfig(hub_token=SECRET)
    assert args.hub_token == SECRET
    assert SECRET not in f"{args} {vars(args)} {args.entries()} {args.to_json_string()}"


@pytest.mark.parametrize(
    ("line", "file"),
    [
        (f"--hub_token {SECRET}", ""),
        (f"--wandb_api_key={SECRET}", ""),
        (f"--hub_token:{SECRET}", ""),
        (f"--seed 1 {SECRET}", ""),
        (f"--seed {HUB_TOKEN}", ""),
        (f"--model_revision {HUB_TOKEN}", ""),
        (f"--dataset_name https://me:{SECRET}@host/rows.jsonl", ""),
        (f"--dataset_name https://host/rows.jsonl?v=1&X-Amz-Signature={SECRET}", ""),
        (f"--output_dir s3://id:a/{SECRET}@bucket/run", ""),
        (f'--deepspeed {{"comet":{{"any":"{SECRET}",}}}}', ""),
        (f'--deepspeed {{"comet":{{"enabled":true,"any":"{SECRET}"}}}}', ""),
        (f'--deepspeed {{"api_key":"{SECRET}"}}', ""),
        ("", f"model_init_kwargs: {{token: {SECRET}}}"),
        ("", f"report_to: [{{wandb: {{login: {SECRET}}}}}]"),
        ("", f"hub_token: *{SECRET}"),
        ("", f"hub_token: !{SECRET}"),
        ("", f"seed: 1\n  hub_token={SECRET}"),
    ],
)
@pytest.mark.usefixtures("environment")
def test_no_refusal_repeats_a_secret(line, file):
    Path("job.yaml").write_text(file or "packing: false")
    assert SECRET not in refusal(f"{line} --config job.yaml")


@pytest.mark.usefixtures("environment")
def test_nor_does_that_of_a_json_whose_secret_lacks_its_quotes():
    Path("ds.json").write_text(f'{{"comet": {{"api_key": {SECRET}}}}}')
    assert refusal("--deepspeed ds.json").endswith("Expecting value at 's', column 23")


def test_a_librarys_error_loses_its_credentials():
    error = ConnectionError(f"no route to http://me:p@{SECRET}@proxy:3128/a?token={SECRET}&b=1")
    assert Failure.of(error).message == "no route to http://***@proxy:3128/a?token=***&b=1"
    assert without_credentials(f"https://{SECRET}@host/rows@v1") == "https://***@host/rows@v1"
    for text in ("hf://datasets/me/rows@main", "http://host:80/a?page=2", "the end token: </s>"):
        assert without_credentials(text) == text


def test_every_invisible_character_is_spelled_out():
    """But for the signs that Arabic, Syriac and Kaithi draw around numbers."""
    signs = {*range(0x600, 0x606), 0x6DD, 0x70F, 0x890, 0x891, 0x8E2, 0x110BD, 0x110CD, 9, 10}
    hidden = [0x34F, 0x115F, 0x3164, 0xFFA0, 0xFE0F, 0xE0100]
    hidden += [
        code
        for code in range(sys.maxunicode + 1)
        if unicodedata.category(chr(code)) in ("Cc", "Cf", "Cs", "Zl", "Zp") and code not in signs
    ]
    assert plain("".join(f"a{chr(code)}b" for code in hidden)).isascii()
    assert plain("\u0645\u202e\u0646") == "\u0645\\u202e\u0646"
    smuggled = "\U0001f3f4\U000e0068\U000e0069\U000e007f\U0001f600\ufe00\ufe01\u200d\u200d"
    assert plain(smuggled).count("\\") == 6


@pytest.mark.parametrize(
    "text",
    [
        "na\xefve \u05e9\u05dc\u05d5\u05dd \u4f60\u597d\tcaf\u0065\u0301\n",
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",  # Persian, with a non-joiner
        "\u0915\u094d\u200d\u0937 \u1781\u17d2\u1798\u17c2\u179a\u200b\u1787\u17b6",
        "\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f\u200d\U0001f525 1\ufe0f\u20e3",
        "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",  # Scotland
    ],
    ids=ascii,
)
def test_scripts_and_emoji_stay_readable(text):
    assert plain(text) == text


def test_an_override_in_a_name_or_a_row_is_escaped(trimtab, models, tmp_path, children):
    rows = write_rows(tmp_path / "a\u202eb.jsonl", [{"prompt": "c\u202ed", "completion": "e"}])
    job = {"model_name_or_path": models["llama"], "dataset_name": rows, "run_name": "f\u202eg"}
    shown = trimtab.ok("data", **job).out + trimtab.ok("plan", **job, html=tmp_path / "p.html").out
    shown += trimtab.run("data", **job | {"dataset_name": tmp_path / "h\u202ei.jsonl"}).err
    page = (tmp_path / "p.html").read_text()
    with pytest.raises(InputError) as caught:
        SFTConfig(**{"j\u202ek": 1})
    shown += str(caught.value)
    assert "\u202e" not in shown + page
    assert all(f"{a}\\u202e{b}" in shown for a, b in ("cd", "hi", "jk"))
    assert all(f"{a}\\u202e{b}" in page for a, b in ("ab", "cd", "fg"))
