"""The pages, read back through an HTML parser and held against the numbers that they draw."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from support import claimed, column, edit_json, flags, make_model, read_json, write_rows
from trimtab import cli

HOSTILE = "</title></style></pre>\"'><img src=x onerror=alert(1)><script>&amp;{{7*7}}%s<!--"
MIB = 2**20


class Element:
    def __init__(self, tag, attributes=()):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    def all(self, tag=None, style=None):
        found = []
        for child in self.children:
            if isinstance(child, Element):
                styles = child.attributes.get("class", "").split()
                if tag in (None, child.tag) and set((style or "").split()) <= set(styles):
                    found.append(child)
                found += child.all(tag, style)
        return found

    def part(self, name):
        (found,) = (child for child in self.all() if child.attributes.get("id") == name)
        return found

    @property
    def raw(self):
        return "".join(child if isinstance(child, str) else child.raw for child in self.children)

    @property
    def text(self):
        return " ".join(self.raw.split())


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("")]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, attributes))
        if tag not in ("meta", "br"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def page_at(path):
    """Every page is well nested, and can neither run nor fetch anything."""
    parser = Parser()
    parser.feed(path.read_text(encoding="utf-8"))
    (page,) = parser.open
    for element in page.all():
        assert element.tag not in ("script", "img", "link", "iframe", "object")
        for name, value in element.attributes.items():
            assert not re.match("on|src|href", name)
            assert not re.search(r"\b(nan|inf)\b", value)
    assert not re.search(r"url\(|@import", page.all("style")[0].raw)
    return page


def drawn(chart, style):
    """The points of a path, in the units that a reader takes from the labels of the axes."""

    def scale(name):
        ticks = [
            (float(tick.attributes[name].rstrip("%")), float(tick.text.replace(",", "")))
            for tick in chart.all("text", name)
        ]
        (a, first), (b, last) = ticks[0], ticks[-1]
        return lambda at: first + (float(at) - a) * (last - first) / (b - a)

    x, y = scale("x"), scale("y")
    (path,) = chart.all("path", style)
    return [(x(a), y(b)) for a, b in re.findall(r"([\d.]+),([\d.]+)", path.attributes["d"])]


@pytest.fixture(scope="module")
def trained(models, rows_file, tmp_path_factory):
    settings = {
        "model_name_or_path": models["llama"],
        "dataset_name": rows_file,
        "output_dir": tmp_path_factory.mktemp("run") / "out",
        "nproc_per_node": 2,
        "per_device_train_batch_size": 3,
        "test_size": 4,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "eval_steps": 3,
        "save_steps": 3,
        "learning_rate": 1e-3,
    }
    assert cli.main(["train", *flags(settings)]) == 0
    return settings["output_dir"]


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture
def report(trimtab, folder):
    def run(log=None):
        if log is not None:
            write_rows(folder / "metrics.jsonl", log)
        trimtab.ok("report", folder)
        return page_at(folder / "report.html")

    return run


@pytest.fixture
def plan(trimtab, models, tmp_path):
    def run(status=0, **settings):
        usual = {"model_name_or_path": models["llama"], "html": tmp_path / "plan.html"}
        outcome = trimtab.run("plan", "--json", **usual | settings)
        assert outcome.status == status, outcome.err
        return json.loads(outcome.out), page_at(tmp_path / "plan.html")

    return run


def test_a_real_run_is_reported_without_torch(folder):
    code = "import sys; sys.modules['torch'] = None; from trimtab import cli; sys.exit(cli.main())"
    subprocess.run([sys.executable, "-c", code, "report", folder], check=True)
    page = page_at(folder / "report.html")

    assert "Trained to its last step, 6" in page.text
    for style, name, steps in (("train", "loss", range(1, 7)), ("eval", "eval_loss", (3, 6))):
        xs, ys = zip(*drawn(page.part("loss"), style), strict=True)
        assert xs == pytest.approx(steps, abs=0.01)
        assert ys == pytest.approx(column(folder, name), abs=1e-3)
    speeds = column(folder, "tokens_per_second")
    found = [y for _, y in drawn(page.part("throughput"), "train")]
    assert found == pytest.approx(speeds, abs=1e-3 * max(speeds))
    assert [value.text for value in page.part("ranks").all("div", "value")] == [
        f"{rank['planned_bytes'] / MIB:,.1f} MiB planned{rank['measured_bytes'] / MIB:,.1f} MiB "
        "measured"
        for rank in read_json(folder / "memory.json")["ranks"]
    ]
    assert "learning_rate0.001" in page.part("settings").text


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"nproc_per_node": 2, "zero_stage": 1, "use_peft": True},
        {"nproc_per_node": 4, "zero_stage": 3, "tensor_parallel_size": 2, "offload_param": "cpu"},
    ],
)
def test_the_drawn_step_reaches_the_plans_fullest_moment(plan, layout):
    record, page = plan(**layout, max_length=4096, device_memory="100GiB", host_memory="100GiB")
    rank = record["ranks"][0]
    assert sum(len(stretch["first_ops"]) for stretch in record["timeline"]) < 420
    fullest = (rank["runtime_bytes"] + sum(rank["purposes"]["train"].values())) / MIB
    chart = page.part("step")
    unit = 1024 if "GiB" in chart.all("svg")[0].attributes["aria-label"] else 1
    top = unit * max(y for _, y in drawn(chart, "scratch"))
    assert top == pytest.approx(fullest, rel=1e-3)


def test_the_timeline_follows_the_program(plan, trimtab, models):
    settings = {"gradient_checkpointing": False, "max_length": 512, "device_memory": "100GiB"}
    settings |= {"zero_stage": 0, "offload_optimizer": "none", "offload_param": "none"}
    timeline = {stretch["name"]: stretch for stretch in plan(**settings)[0]["timeline"]}
    assert list(timeline) == ["begin", "forward", "loss", "backward", "reduce", "update"]

    text = trimtab.ok("plan", "--program", model_name_or_path=models["llama"], **settings).out
    lines = text[text.index("train.begin:") : text.index("eval.begin:")].splitlines()
    assert sum(each["ops"] for each in timeline.values()) == sum(line[0] == " " for line in lines)

    weights = 4 * make_model("llama").num_parameters()
    for name, stretch in timeline.items():
        sizes = stretch["bytes"]
        assert sizes["optimizer"] == pytest.approx([2 * weights] * len(sizes["logits"]), rel=0.01)
        assert any(sizes["logits"]) == (name == "loss")
    forward, backward = (timeline[name]["bytes"]["activations"] for name in ("forward", "backward"))
    assert 5 * forward[0] < forward[-1]
    assert 5 * backward[-1] < backward[0]


def test_a_job_that_does_not_fit_gets_its_page(plan):
    record, page = plan(status=3, device_memory="100MiB")
    (budget,) = record["budgets"]
    assert "Does not fit" in page.all("header")[0].text
    assert f"{budget['needed'] / MIB - 100:,.1f} MiB missing" in page.part("budgets").text


def test_the_name_of_the_page(trimtab, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"model_name_or_path": models["llama"]}
    assert "Planned peak" in trimtab.ok("plan", "--html", **settings).out
    (tmp_path / "job.yaml").write_text("seed: 1")
    trimtab.refuses("plan", settings | {"html": "job.yaml"}, "ends in .html", "job.yaml")
    trimtab.refuses("plan", settings | {"html": "gone/a.html"}, "cannot write gone/a.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.yaml", "plan.html"]
    assert (tmp_path / "job.yaml").read_text() == "seed: 1"


def test_names_and_rows_stay_text(plan, models, tmp_path):
    model = shutil.copytree(models["llama"], tmp_path / HOSTILE)
    rows = write_rows(tmp_path / "<b>.jsonl", [{"prompt": HOSTILE + "\n", "completion": HOSTILE}])
    _, page = plan(model_name_or_path=model, dataset_name=rows, run_name=HOSTILE)
    assert page.all("h1")[0].raw == HOSTILE
    assert page.all("title")[0].raw.startswith(HOSTILE)
    assert {str(model), str(rows)} <= {value.raw for value in page.part("settings").all("dd")}
    (row,) = page.all("pre")
    assert row.raw == f"<s>{HOSTILE}\n{HOSTILE}</s>"
    assert [mark.raw for mark in row.all("mark")] == [f"{HOSTILE}</s>"]


def test_every_text_of_the_records_stays_text(report, folder):
    def filled(text):
        record = read_json(folder / "plan.json")
        rank = record["ranks"][0] | {"sent_bytes": {text: 1}}
        sizes = {"step_seconds": 1.5, "device_bytes": 1, "node_bytes": 1, "fits": True}
        edit_json(
            folder / "plan.json",
            ranks=[rank, rank],
            settings={"device": text, "zero_stage": text, "recomputed_layers": text},
            job=record["job"] | {"method": text},
            budgets=[{"name": text, "limit": 2, "needed": 1}],
            timeline=[stretch | {"name": text} for stretch in record["timeline"]],
            estimate=sizes | {"tokens_per_second": 9, "hardware": text, "seconds": {text: 1.5}},
            chosen=[text],
            candidates=[sizes | {"settings": {text: [text, i]}, "chosen": i < 1} for i in (0, 1)],
            remedies=[{"flags": text, "changes_result": True}],
        )
        settings = {"run_name": text + "\0\udc80", "model_name_or_path": text, text: {text: text}}
        (folder / "training_config.json").write_text(json.dumps(settings))
        return report()

    harmless, page = filled("harmless"), filled(HOSTILE)
    assert [(each.tag, list(each.attributes)) for each in page.all()] == [
        (each.tag, list(each.attributes)) for each in harmless.all()
    ]
    assert page.all("h1")[0].raw == HOSTILE + r"\x00\udc80"
    assert page.part("remedies").all("code")[0].raw == HOSTILE
    assert f"An estimate from a cost model, for {HOSTILE}: about 1.5 s" in page.text
    assert len(page.part("candidates").all("tr", "chosen")) == 1


def test_an_earlier_releases_records_give_away_nothing(report, folder):
    deepspeed = {"comet": {"enabled": False, "api_key": "s3cr3t", "other": "s3cr3t"}}
    name = "a\u202eb https://me:s3cr3t@host"
    edit_json(folder / "training_config.json", deepspeed=deepspeed, run_name=name, token="s3cr3t")
    plan = read_json(folder / "plan.json")
    edit_json(folder / "plan.json", settings=plan["settings"] | {"nvme_path": name})
    page = report()
    assert page.all("h1")[0].raw == r"a\u202eb https://***@host"
    assert "comet" in page.text
    assert not re.search("s3cr3t|\u202e", (folder / "report.html").read_text())


def test_a_name_that_the_terminal_cannot_encode(folder):
    folder = folder.rename(folder.with_name("caf\xe9"))
    command = [sys.executable, "-m", "trimtab", "report", folder]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True
    )
    assert rb"caf\xe9/report.html" in result.stdout


def test_records_that_another_tool_has_saved_give_the_same_page(report, folder):
    parts = ("step", "loss", "ranks", "phases", "budgets")
    before = report()
    for name in ("plan.json", "memory.json"):
        values = json.loads((folder / name).read_text(), parse_int=float)
        (folder / name).write_text(json.dumps(values, sort_keys=True), encoding="utf-16")
    log = folder / "metrics.jsonl"
    log.write_text("\r\n\r\n".join(log.read_text().splitlines()[::-1]), encoding="utf-8-sig")
    after = report()
    assert [after.part(name).text for name in parts] == [before.part(name).text for name in parts]


def test_a_run_that_was_killed_or_is_still_going(report, folder):
    log = folder / "metrics.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:2]) + lines[2][:30])
    (folder / "memory.json").unlink()
    page = report()
    assert len(drawn(page.part("loss"), "train")) == 2
    for words in ("Not at its end: last logged at step 2", "is cut off", "as after a kill"):
        assert words in page.text
    assert "Measured peak" not in page.text

    with claimed(folder):
        assert "Still running, last logged at step 2" in report().text
    log.unlink()
    assert "No step is logged" in report().text


def test_a_resumed_run(trimtab, report, folder):
    earlier = (folder / "memory.json").read_text()
    again = {"config": folder / "training_config.json", "output_dir": folder, "nproc_per_node": 1}
    trimtab.train(again, resume_from_checkpoint=folder / "checkpoint-3", max_steps=8)
    page = report()
    steps = [x for x, _ in drawn(page.part("loss"), "train")]
    assert steps == pytest.approx(range(1, 9), abs=0.01)
    assert len(page.part("ranks").all("div", "thin")) == 1

    (folder / "memory.json").write_text(earlier)  # as it is until the resumed run ends
    page = report()
    assert "from before the run was resumed" in page.text
    assert not page.part("ranks").all("div", "thin")


def test_values_that_are_no_numbers_leave_gaps(report):
    losses = [3, None, 2, math.nan, math.inf, 1, 1e300]
    page = report(
        [{"step": i, "loss": loss, "grad_norm": None} for i, loss in enumerate(losses, 1)]
    )
    assert [y for _, y in drawn(page.part("loss"), "train")] == pytest.approx([3, 2, 1])
    assert page.part("loss").all("path")[0].attributes["d"].count("M") == 3
    assert "loss is not a finite number at 4 of 7" in page.text
    assert "grad_norm is not a finite number at 7 of 7" in page.text


@pytest.mark.parametrize("loss", [0, 2.5, -1, 3e-7, 1e30])
def test_a_single_point(report, loss):
    chart = report([{"step": 1, "loss": loss}]).part("loss")
    assert drawn(chart, "train") == [pytest.approx((1, loss), rel=1e-3)]
    assert len(chart.all("circle")) == 1


def test_a_long_run_is_thinned_and_keeps_its_spike(report, folder):
    log = [{"step": i, "loss": 9 if i == 61_803 else 3 - i / 1e5} for i in range(1, 100_001)]
    chart = report(log).part("loss")
    assert (folder / "report.html").stat().st_size < 150_000
    for x, y in drawn(chart, "line"):
        assert y == pytest.approx(3 - x / 1e5, abs=0.03)
    x, y = max(drawn(chart, "band"), key=lambda point: point[1])
    assert (x, y) == (pytest.approx(61_803, abs=250), pytest.approx(9, abs=0.01))


def test_a_thousand_ranks_show_the_one_that_stands_out(report, folder):
    record, (first, _) = (
        read_json(folder / "plan.json"),
        read_json(folder / "memory.json")["ranks"],
    )
    mesh = {"nnodes": 128, "nproc_per_node": 8}
    edit_json(
        folder / "plan.json", ranks=record["ranks"][:1] * 1024, settings=record["settings"] | mesh
    )
    peaks = [(1000 if rank == 777 else 100) * MIB for rank in range(1024)]
    ranks = [first | {"rank": rank, "measured_bytes": peak} for rank, peak in enumerate(peaks)]
    edit_json(folder / "memory.json", ranks=ranks)
    page = report()
    part = page.part("ranks")
    assert "Rank 777 measured the most" in part.text
    assert "over plan" in page.text
    assert part.all("div", "label")[6].text == "ranks 768\N{EN DASH}895"
    values = [value.text for value in part.all("b")]
    assert values == ["100.0 MiB"] * 6 + ["100.0 MiB to 1,000.0 MiB", "100.0 MiB"]


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("plan.json", lambda text: text[:99], "not valid JSON"),
        ("plan.json", lambda _: '{"tasks": []}', "fits is missing"),
        ("plan.json", lambda text: text.replace('"ops": ', '"ops": -'), "timeline[0].ops is -"),
        ("plan.json", lambda text: text.replace('"logits": [', '"logits": [1,'), "bytes.logits"),
        ("memory.json", lambda _: '{"ranks": [3]}', "ranks[0] is 3, but should be an object"),
        ("training_config.json", lambda _: "[]", "must hold a JSON object"),
        ("metrics.jsonl", lambda text: text[:20] + "\n" + text, "line 1 is not valid JSON"),
        ("metrics.jsonl", lambda _: "step,loss", "line 1 is not valid JSON"),
        ("metrics.jsonl", lambda _: '\n{"step": 1, "loss": "1,5"}', 'line 2: loss is "1,5"'),
        ("metrics.jsonl", lambda _: '{"loss": 1}', "step is missing"),
    ],
)
def test_a_damaged_file_is_named(trimtab, folder, name, damage, words):
    (folder / name).write_text(damage((folder / name).read_text()))
    outcome = trimtab.run("report", folder)
    (line,) = outcome.err.splitlines()
    assert outcome.status == 2
    assert str(folder / name) in line
    assert words in line
    assert not (folder / "report.html").exists()


def test_what_is_no_run_is_refused(trimtab, folder, tmp_path):
    for words, expected in (
        ([], "trimtab report OUTPUT_DIR"),
        ([folder, "--seed", 1], "nothing else"),
        ([tmp_path], "holds no run"),
        ([tmp_path / "gone"], "No such file"),
        ([folder / "plan.json"], f"which may be {folder}"),
        ([folder / "checkpoint-3"], f"which may be {folder}"),
    ):
        outcome = trimtab.run("report", *words)
        assert outcome.status == 2
        assert expected in outcome.err
