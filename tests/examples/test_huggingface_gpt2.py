"""The script starts from a tiny GPT-2 in a folder, so that nothing is downloaded."""

import logging
import math
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from modtrain.errors import ModtrainWarning
from tests.examples.scripts import Log, arguments

pytestmark = pytest.mark.model_zoo

TEXT = "".join(topics.values())[:30_000]


@pytest.fixture
def script(example, tmp_path, monkeypatch):
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    monkeypatch.chdir(tmp_path)
    Path("python.txt").write_text(TEXT, "utf-8")
    (pieces := ByteLevelBPETokenizer()).train_from_iterator([TEXT], 400, show_progress=False)
    pieces.save("pieces.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file="pieces.json").save_pretrained("tiny")
    sizes = {"vocab_size": 400, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    return example("huggingface-gpt2.train")


def perplexity_of(folder, script):
    """Over the held-out passages, one by one, so without padding."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    passages = script.read_passages(Path("python.txt"), AutoTokenizer.from_pretrained(folder), 32)
    with torch.no_grad():
        sums = [model(p[None], labels=p[None]).loss * (len(p) - 1) for p in passages[::10]]
    return math.exp(sum(sums) / sum(len(p) - 1 for p in passages[::10]))


@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
def test_the_saved_model_is_the_trained_one_and_a_second_run_trains_no_more(script, caplog):
    def run():
        caplog.clear()
        options = "--model tiny --length 32 --lr 0.01 --num-epochs 2 --accumulate 2 --batch-size 7"
        with caplog.at_level(logging.INFO):
            script.main(arguments("python.txt out --devices cpu:0 cpu:1", options))
        return Log("\n".join(caplog.messages))

    log, before, after = run(), perplexity_of("tiny", script), perplexity_of("out", script)
    assert after < before / 2
    assert log.values("Pretrained-perplexity") == [pytest.approx(before, rel=1e-4)]
    assert log.values("Fine-tuned-perplexity") == [pytest.approx(after, rel=1e-4)]
    with pytest.warns(ModtrainWarning, match="skips ahead to batch 0 of epoch 2"):
        assert not run().values("Train-loss")
    assert perplexity_of("out", script) == after


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "0 passages"), (b"Too short.\n\nBy far.", "2 passages"), (b"\xff\xfe", "not UTF-8")],
)
def test_a_text_that_will_not_do_is_named(script, capsys, content, cause):
    Path("bad.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        script.main(["bad.txt", "out", "--model", "tiny"])
    error = capsys.readouterr().err
    assert "bad.txt" in error and cause in error
