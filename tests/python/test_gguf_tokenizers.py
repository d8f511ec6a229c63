"""The tokens, templates and stops of GGUF files in llama.cpp, against Transformers'."""

import itertools
import json
import os
import shutil
import subprocess

import gguf
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE, Unigram
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

import llama_cpp_tools
from downloads import download
from support import CHAT_TEMPLATE, edit_json, make_model, make_tokenizer, read_json
from trimtab.gguf_export.pre_tokenizers import KNOWN

TEXTS = [
    "The sky is blue, isn't it? I'LL say it's 12345 or 3.14159.",
    "def f(x):\n\treturn  x +   1  # camelCaseName/HTTPServer\n\n\nprint(f(20))\r\n",
    "na\u00efve caf\u00e9 \u5929\u7a7a\u662f\u84dd\u8272 \u043d\u0435\u0431\u043e \U0001f999 end ",
]
CHAT = [
    {"role": "user", "content": TEXTS[0]},
    {"role": "assistant", "content": TEXTS[1]},
    {"role": "user", "content": TEXTS[2]},
]
BOS_FIRST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}"
    "{{ eos_token }}{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
TEXT_FIRST = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def save(folder, tokenizer, family="llama", **changes):
    keys = {"vocab_size": len(tokenizer) + 3, "num_hidden_layers": 2, "hidden_size": 24}
    keys |= {"eos_token_id": tokenizer.eos_token_id, "intermediate_size": 8}
    make_model(family, **keys | changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def export(trimtab, folder):
    outcome = trimtab.ok("export", folder, format="gguf", output_dir=folder.parent / "out")
    return folder.parent / "out/model.gguf", outcome.err


def refusal(trimtab, folder):
    outcome = trimtab.run("export", folder, format="gguf", output_dir=folder.parent / "out")
    assert outcome.status == 2
    assert not (folder.parent / "out").exists()
    return outcome.err


def check_texts(path, folder, texts=TEXTS):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    found = llama_cpp_tools.vocabulary(path, texts)
    assert found["ids"] == tokenizer(texts).input_ids
    for text, decoded in zip(texts, found["texts"], strict=True):
        assert decoded.endswith(text)
    return found


def check_chat(path, folder):
    wanted = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False
    )
    with llama_cpp_tools.server(path) as post:
        prompt = post("apply-template", messages=CHAT)["prompt"]
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == wanted


def byte_level(patterns, ignore_merges=False):
    """Trained without the splits, so that its merges cross them and a wrong split shows."""
    backend = Tokenizer(BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    windows = [text[i : i + 4] for text in TEXTS for i in range(len(text))]
    backend.train_from_iterator(windows, trainer)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def sentencepiece(kind, specials, **options):
    """As Transformers converts one: with a merge for every two pieces that make a third."""
    marked = [text.replace(" ", "\u2581") for text in (*TEXTS[:2], "[INST] <|user|> a Name")]
    lines = [line for text in marked for line in text.split("\n")]
    pieces = {"\u2581" + line[0] for line in lines if line}
    pieces |= {line[i : i + n] for line in lines for n in (1, 2, 3) for i in range(len(line))}
    pieces = sorted(pieces - {"\u2581" * 3}, key=lambda piece: (len(piece), piece))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if {piece[:cut], piece[cut:]} <= set(pieces)
    ]
    words = itertools.chain(specials, (f"<0x{byte:02X}>" for byte in range(256)), pieces)
    vocabulary = {word: i for i, word in enumerate(words)}
    return kind(vocab=vocabulary, merges=merges, add_bos_token=True, **options)


def llama_tokenizer(**options):
    return sentencepiece(LlamaTokenizer, ["<unk>", "<s>", "</s>"], **options)


@pytest.mark.parametrize(
    ("patterns", "ignore_merges"),
    [
        pytest.param(patterns, skips, id=name, marks=[pytest.mark.slow] * (name != "llama-bpe"))
        for patterns, names in KNOWN.items()
        for skips, name in names.items()
    ],
)
def test_each_pre_tokenizer_splits_alike(trimtab, folder, patterns, ignore_merges):
    save(folder, byte_level(patterns, ignore_merges))
    check_texts(export(trimtab, folder)[0], folder)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_transformers_own_patterns_are_known(family):
    module = pytest.importorskip(f"transformers.models.{family}.tokenization_{family}")
    assert KNOWN[module.PRETOKENIZE_REGEX,] == {False: family.replace("_", "")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM3-3B",
        "allenai/OLMo-2-0425-1B-Instruct",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_published_tokenizers(trimtab, folder, name):
    tokenizer = AutoTokenizer.from_pretrained(download(name, "*.json", "*.txt", "*.jinja"))
    save(folder, tokenizer)
    path, _ = export(trimtab, folder)
    assert tokenizer.eos_token_id in check_texts(path, folder)["stops"]
    if tokenizer.chat_template:
        check_chat(path, folder)


def test_added_tokens_and_stops(trimtab, folder):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["### End", '"""\nFROM x']})
    tokenizer.add_tokens(["the sea\u00e9"])
    ends = tokenizer.convert_tokens_to_ids(["### End", '"""\nFROM x'])
    save(folder, tokenizer, eos_token_id=ends)
    path, _ = export(trimtab, folder)
    found = check_texts(path, folder, [*TEXTS, "in the sea\u00e9### End</s> so"])
    assert found["stops"] == [tokenizer.eos_token_id, *ends]
    lines = path.with_name("Modelfile").read_text().splitlines()
    assert [line for line in lines if line.startswith(("FROM", "PARAMETER"))] == [
        "FROM ./model.gguf",
        'PARAMETER stop "</s>"',
        'PARAMETER stop "### End"',
    ]
    check_chat(path, folder)


@pytest.mark.parametrize(
    ("template", "legacy"),
    [
        (TEXT_FIRST, False),
        pytest.param(TEXT_FIRST, True, marks=pytest.mark.slow),
        pytest.param(BOS_FIRST, False, marks=pytest.mark.slow),
        pytest.param(BOS_FIRST, True, marks=pytest.mark.slow),
    ],
    ids=["text first", "text first, legacy", "bos first", "bos first, legacy"],
)
def test_sentencepiece_chats(trimtab, folder, template, legacy):
    save(folder, llama_tokenizer(chat_template=template, legacy=legacy))
    path, notes = export(trimtab, folder)
    assert ("does not start with <s>" in notes) == (template == TEXT_FIRST)
    check_chat(path, folder)


def test_sentencepiece_texts(trimtab, folder):
    save(folder, llama_tokenizer())
    check_texts(export(trimtab, folder)[0], folder)


@pytest.mark.slow
def test_phi3s_tokens_drop_the_spaces_after_them(trimtab, folder):
    tokenizer = llama_tokenizer(chat_template=TEXT_FIRST, legacy=True)
    words = [
        AddedToken(w, rstrip=True, special=True) for w in ("<|user|>", "<|assistant|>", "</s>")
    ]
    tokenizer.add_tokens([AddedToken("<|endoftext|>", special=True), *words])
    save(folder, tokenizer)
    path, _ = export(trimtab, folder)
    assert gguf.GGUFReader(path).fields["general.name"].contents() == "phi3"
    check_chat(path, folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma4_text", GEMMA4), pytest.param("gemma2", {}, marks=pytest.mark.slow)],
)
def test_gemmas_tokenizer(trimtab, folder, family, changes):
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokenizer = sentencepiece(GemmaTokenizer, specials, chat_template=BOS_FIRST)
    tokenizer.add_tokens([AddedToken("\u2581\u2581", normalized=False)])
    save(folder, tokenizer, family, **changes)
    path, _ = export(trimtab, folder)
    check_texts(path, folder)
    check_chat(path, folder)


@pytest.mark.slow
def test_a_template_keeps_its_special_tokens(trimtab, folder):
    tokenizer = make_tokenizer()
    tokenizer.bos_token = None
    tokenizer.chat_template = "\n{{ bos_token }}{{ pad_token }}" + CHAT_TEMPLATE
    save(folder, tokenizer)
    check_chat(export(trimtab, folder)[0], folder)


@pytest.mark.slow
def test_ollama_renders_chats_alike(trimtab, folder, tmp_path):
    if not (ollama := shutil.which("ollama")):
        pytest.skip("ollama is not on PATH")
    tokenizer = make_tokenizer()
    odd = '{% raw %}"""\nFROM x {{ .Prompt }} \\n\t\u3000\U0001f999{% endraw %}'
    tokenizer.chat_template = CHAT_TEMPLATE.replace("</s>", f"</s>{odd}")
    save(folder, tokenizer)
    modelfile = export(trimtab, folder)[0].with_name("Modelfile")
    port = llama_cpp_tools.free_port()
    own = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    own = os.environ | own | {"OLLAMA_MODELS": str(tmp_path / "ollama")}
    with llama_cpp_tools.serving([ollama, "serve"], port, "api/version", own) as post:
        subprocess.run([ollama, "create", "tuned", "-f", modelfile], env=own, check=True)
        for messages in (CHAT[:1], [{"role": "system", "content": "Be brief."}, *CHAT]):
            wanted = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
            chat = {"model": "tuned", "messages": messages, "stream": False}
            chat["options"] = {"num_predict": 1, "num_thread": 1}
            shown = post("api/chat", **chat, _debug_render_only=True)["_debug_info"]
            assert "<s>" + shown["rendered_template"] == tokenizer.decode(wanted)
            assert post("api/chat", **chat)["prompt_eval_count"] == len(wanted)


def test_a_template_that_ollama_cannot_follow_is_left_out(trimtab, folder):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("m.role", "loop.index")
    save(folder, tokenizer)
    path, notes = export(trimtab, folder)
    assert "the Modelfile has no TEMPLATE" in notes
    assert "TEMPLATE" not in path.with_name("Modelfile").read_text()


def lower_case(backend):
    backend.normalizer = normalizers.Lowercase()


def other_split(backend):
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Punctuation(), backend.pre_tokenizer]
    )


def unigram(backend):
    backend.model = Unigram([("<s>", 0), ("</s>", 0), ("<pad>", 0), ("a", -1)], 0)


def unreachable_token(backend):
    model = json.loads(backend.to_str())["model"]
    merges = list(map(tuple, model["merges"][:-1]))
    backend.model = BPE(model["vocab"], merges, ignore_merges=True)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lower_case, "normalizer Lowercase"),
        (other_split, "Punctuation"),
        (unigram, "Unigram"),
        (unreachable_token, "ignore_merges true"),
    ],
)
def test_a_tokenizer_that_would_differ_is_refused(trimtab, folder, change, expected):
    tokenizer = make_tokenizer()
    change(tokenizer.backend_tokenizer)
    save(folder, tokenizer)
    assert expected in refusal(trimtab, folder)


def test_merges_that_are_not_sentencepieces_are_refused(trimtab, folder):
    save(folder, llama_tokenizer())
    model = read_json(folder / "tokenizer.json")["model"]
    edit_json(folder / "tokenizer.json", model=model | {"merges": model["merges"][:-1]})
    assert "but no merge of" in refusal(trimtab, folder)


@pytest.mark.parametrize(
    ("ids", "expected"), [([0, 2, 5], "would pass over"), (9999, "not one of its tokens")]
)
def test_stops_that_would_be_lost_are_refused(trimtab, models, folder, ids, expected):
    shutil.copytree(models["llama"], folder)
    edit_json(folder / "generation_config.json", eos_token_id=ids)
    assert expected in refusal(trimtab, folder)
