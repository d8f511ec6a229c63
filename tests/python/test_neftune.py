"""NEFTune against Transformers' own hook, which is given the same random numbers."""

import pytest
from transformers.integrations.neftune import neftune_post_forward_hook

from gradients import ONE_STEP, Gradients
from layouts import spread
from masks import KnownNoise
from reference import load, mean_loss
from support import column, write_rows


@pytest.fixture
def case(folder_of, rows, rows_file, monkeypatch, tmp_path):
    def prepare(name):
        model = load(folder_of(name))
        embedding = model.get_input_embeddings()
        embedding.neftune_noise_alpha = 15
        embedding.register_forward_hook(neftune_post_forward_hook)
        with monkeypatch.context() as patch:
            expected = Gradients(model, rows, KnownNoise(42, patch))
        settings = {"model_name_or_path": folder_of(name), "dataset_name": rows_file}
        settings |= {"neftune_noise_alpha": 15, "output_dir": tmp_path / "out"}
        return ONE_STEP | settings, lambda out: expected.check(out, load(out))

    return prepare


# Gemma scales its embeddings before the noise, and Granite after it.
@pytest.mark.parametrize(("name", "kernels"), [("gemma2", "auto"), ("granite", "aten")])
def test_every_gradient_and_no_noise_in_evaluation(trimtab, case, rows, tmp_path, name, kernels):
    settings, check = case(name)
    held = {"eval_dataset_name": write_rows(tmp_path / "held.jsonl", rows[:4])}
    check(out := trimtab.train(settings | held, kernels=kernels, eval_on_start=True))
    clean = mean_loss(load(settings["model_name_or_path"]), rows[:4])
    assert column(out, "eval_loss")[0] == pytest.approx(clean, rel=1e-5)


@pytest.mark.long
def test_a_tensor_group_adds_it_once(workers, case, tmp_path):
    settings, check = case("gpt2")
    check(workers.train(spread(settings, tmp_path, 1, 0, tensor_parallel_size=2), 2))
