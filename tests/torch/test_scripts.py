"""vea-record and vea-perplexity. They run in this process, which has PyTorch loaded already."""

import json
import sys
from pathlib import Path

import pytest
import torch
import vea_program
import vea_torch
from safetensors.torch import load_file
from support import vea


@pytest.fixture
def run(monkeypatch, capsys):
    def run_script(script, *arguments, status=0):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        monkeypatch.setattr(sys, "path", sys.path.copy())
        try:
            getattr(vea_program, Path(script).stem)()
            code = 0
        except SystemExit as end:
            code = end.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.out

    return run_script


def test_record_py_runs_a_script_unchanged(run, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(
        "import sys, torch\n"
        "x = torch.ones(1, 2, int(sys.argv[2]), 8)\n"
        "for _ in range(3): torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
        "sys.exit(0)\n"
    )
    run("record.py", "-o", tmp_path / "out.safetensors", "--layers", "1", "--script", script, "--rows", "5")
    shapes = {name: tensor.shape for name, tensor in load_file(tmp_path / "out.safetensors").items()}
    assert shapes == {f"layers.1.{role}": (1, 2, 5, 8) for role in "qkv"}


@pytest.fixture
def folder(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a small text"], vocab_size=256, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2, initializer_range=0.14)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    return tmp_path


def test_record_py_takes_a_text_with_a_bom_and_crlf_and_pads_a_batch_on_the_left(run, folder):
    path = folder / "out.safetensors"

    def recorded(encoding, *flags, newline="\n"):
        (folder / "text").write_text("some words,\n" * 9, encoding=encoding, newline=newline)
        run("record.py", "--model", folder, "--text", folder / "text", "--tokens", "50", "-o", path, *flags)
        return {name: tensor.clone() for name, tensor in load_file(path).items()}

    plain = recorded("utf-8")["layers.1.v"]
    marked = recorded("utf-8-sig", newline="\r\n")["layers.1.v"]
    assert plain.shape == (1, 2, 50, 32) and torch.equal(marked, plain)
    assert plain.dtype == torch.float32  # the checkpoint's
    padded = recorded("utf-8", "--batch", "2")
    assert padded["layers.0.mask"][:, 0, -1].tolist() == [[True] * 50, [False] * 25 + [True] * 25]
    assert torch.allclose(padded["layers.1.v"][1, :, 25:], plain[0, :, :25], atol=0.05)


def test_record_py_gives_the_text_to_an_encoder_and_its_decoder(run, folder):
    transformers, path = pytest.importorskip("transformers"), folder / "out.safetensors"
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=256, d_model=128, **layers)
    transformers.BartModel(config).save_pretrained(folder)
    assert "3 calls" in run("record.py", "--model", folder, "--tokens", "20", "--batch", "2", "-o", path)


@pytest.mark.parametrize(
    ("kind", "script", "cause"),
    [
        ("BertModel", "perplexity.py", "its checkpoint lacks cls.predictions"),
        ("BertForMaskedLM", "perplexity.py", "sees later tokens"),
        ("BertForMaskedLM", "compare_caches.py", "sees later tokens"),
        ("ViTModel", "record.py", "it reads pixel_values, not text"),
    ],
)
def test_a_model_that_would_give_meaningless_figures_is_refused(monkeypatch, folder, kind, script, cause):
    model = getattr(pytest.importorskip("transformers"), kind)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model(model.config_class(vocab_size=256, initializer_range=0.2, **sizes)).save_pretrained(folder)
    output = ["-o", str(folder / "out.safetensors")] if script == "record.py" else []
    monkeypatch.setattr(sys, "argv", [script, "--model", str(folder), *output])
    with pytest.raises(SystemExit, match=cause):
        getattr(vea_program, Path(script).stem)()


def test_perplexity_py_measures_variants_options_and_a_plan(run, folder):
    def table(*flags):
        lines = run("perplexity.py", "--model", folder, "--tokens", "200", *flags).splitlines()[3:]
        return {line.split()[0]: line.split()[1:] for line in lines}

    rows = table("--skip", "0")
    assert list(rows) == ["unchanged", *vea_torch.variants()]
    for variant in vea_torch.variants():
        perplexity, _, _, divergence, same_top, *calls = rows[variant]
        assert 0 < abs(float(perplexity) / float(rows["unchanged"][0]) - 1) < 0.01
        assert 0 < float(divergence) < 0.001 and 90 < float(same_top[:-1]) <= 100 and calls == ["1,", "1"]

    run("record.py", "--model", folder, "--tokens", "50", "-o", folder / "in.safetensors")
    vea("report", folder / "in.safetensors", "--plan", folder / "plan.json", "-o", folder / "report.html")
    rows = table("--plan", folder / "plan.json", "--variant", "hopper", "--variant", "hopper+rotate")
    assert rows["plan.json"] == rows["hopper"] != rows["hopper+rotate"]
    rows = table("--recipe", '{"name": "exact"}', "--recipe", '{"q": "nvfp4"}')
    assert float(rows["exact"][3]) == 0 < float(rows["recipe-2"][3])
    run("perplexity.py", "--variant", "hoper", status=2)


def test_only_a_count_of_tokens_that_was_asked_for_can_be_too_many_for_the_model(run, folder):
    flags = "perplexity.py", "--model", folder, "--recipe", '{"name": "exact"}'
    assert "1023 predicted tokens" in run(*flags)
    run(*flags, "--tokens", "1025", status=f"{folder} takes at most 1024 tokens: lower --tokens")


def test_compare_caches_reads_each_recipe_as_a_cache_and_draws_a_chart(run, folder):
    arguments = "compare_caches", "--model", folder, "--tokens", "80"
    # The last two are the same for a step of decoding, but in one pass the first would see later tokens.
    recipes = "kivi2", "q8_0", '{"v": {"format": "int3"}}', '{"v": {"format": "int3"}, "exact": {}}'
    printed = run(*arguments, *(f"--recipe={recipe}" for recipe in recipes), "--plot", folder / "chart.svg")
    rows = {name: figures for name, *figures in map(str.split, printed.splitlines()[4:8])}
    assert (rows["kivi2"][0], rows["q8_0"][0]) == ("3.00", "8.50")
    assert all(float(rows["kivi2"][column]) > float(rows["q8_0"][column]) for column in (4, 5))
    assert rows["recipe-3"] == rows["recipe-4"]
    assert "worst head" in printed.split("\n\n", 2)[2]
    assert "kivi2" in (folder / "chart.svg").read_text()
    run(*arguments, "--plot", folder / "config.json", status=2)
    run(*arguments, "--recipe", "kivi3", status=2)


def test_perplexity_py_keeps_rows_of_one_name_and_decodes_whatever_the_config_says(run, folder):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_cache": False}))
    flags = "--variant", "hopper", "--recipe", "hopper", "--cache", "16"
    lines = run("perplexity.py", "--model", folder, "--tokens", "20", *flags).splitlines()[4:7]
    assert [line[:12].strip() for line in lines] == ["hopper", "hopper (2)", "cache 16,16"]


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        (vea_program.perplexity, "--variant", "hopper+guard=no"),
        (vea_program.perplexity, "--recipe", "{k"),
        (vea_program.perplexity, "--device", "gpu"),
        (vea_program.compare_caches, "--recipe", "{k"),
        (vea_program.compare_caches, "--device", "cuda:99"),
    ],
)
def test_a_bad_value_is_refused_with_its_flag(monkeypatch, capsys, command, flag, value):
    monkeypatch.setattr(sys, "argv", ["command", flag, value])
    with pytest.raises(SystemExit):
        command()
    assert flag in capsys.readouterr().err.splitlines()[-1]


def test_perplexity_py_decodes_from_a_cache_after_a_prompt(run, folder):
    flags = "--model", folder, "--tokens", "400", "--prompt", "390"
    text = run(
        "perplexity.py", *flags, "--variant", "hopper", "--cache", "16", "--cache", "4", "--cache", "auto"
    )
    rows = {line[:12].strip(): line[12:].split() for line in text.splitlines()[:8]}
    assert list(rows)[3:8] == ["unchanged", "hopper", "cache 16,16", "cache 4,4", "cache auto"]
    assert "9 predicted tokens" in text and rows["hopper"][-2:] == ["20,", "0"]
    assert float(rows["cache 16,16"][3]) == 0 < float(rows["cache 4,4"][3])
    assert float(rows["cache auto"][3]) <= float(rows["cache 4,4"][3]) and text.count("K bits") == 3
    run("perplexity.py", "--cache", "5", status=2)
    run("perplexity.py", "--cache", "4", "--skip", "0", status=2)
    too_long = "vea-perplexity: a prompt of 400 leaves too few of the 400 tokens to predict"
    run("perplexity.py", *flags[:4], "--prompt", "400", status=too_long)
