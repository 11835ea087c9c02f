"""Ranks over gloo generate what one does."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

import stretto
from stretto._cli import main
from stretto._serving.ranks.share import bytes_on_a_rank, division_of, outline_of
from tests.support import engine_ranks
from tests.support.engine_ranks import OPTIONS, PROMPTS
from tests.support.models import gemma2, llama, mixtral, qwen2, qwen3_moe
from tests.support.serving import byte_tokenizer, served
from tests.support.slow import slow

pytestmark = pytest.mark.skipif(
    not hasattr(DistributedConfig, "ep_size"), reason="needs a newer transformers"
)
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "mixtral": (mixtral, {}),
    "llama with biases": (llama, {"attention_bias": True, "mlp_bias": True}),
    "qwen2": (qwen2, {}),
    "gemma2": (gemma2, {}),
    "qwen3_moe": (qwen3_moe, {"num_experts": 4}),
}


def launch(folder, count, names):
    for name in names:
        family, changes = FAMILIES[name]
        served(family, dtype=torch.float32, **HEADS, **changes).save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    folders = [folder / name for name in names]
    ranks = [
        subprocess.Popen(
            [sys.executable, engine_ranks.__file__, folder, str(rank), str(count), *folders],
            env={**os.environ, **environment},
        )
        for rank in range(count)
    ]
    try:
        assert [each.wait(900) for each in ranks] == [0] * count
    finally:
        for each in ranks:
            each.kill()


@pytest.mark.parametrize(
    ("count", "names"), [(2, ["mixtral"]), slow(2, [*FAMILIES][1:]), slow(4, [*FAMILIES])]
)
def test_ranks_generate_what_one_does_and_notice_one_that_dies(tmp_path, count, names):
    launch(tmp_path, count, names)
    seen = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(count)]
    for name in names:
        alone = stretto.Engine(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name), tmp_path / name
        )
        wanted, scores = alone.generate(PROMPTS, **OPTIONS), alone.score(PROMPTS[1])
        assert seen[0][name]["streamed"] == wanted[0].token_ids
        for found in (each[name] for each in seen):
            for ours, theirs in zip(found["results"], wanted, strict=True):
                assert (ours.text, ours.token_ids) == (theirs.text, theirs.token_ids)
                assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-5)
            assert found["scores"][1:] == pytest.approx(scores[1:], abs=2e-5)
            assert "token id 1000000" in found["error"] and f"The {count} ranks" in found["report"]
            assert found["bytes"] == pytest.approx(
                bytes_on_a_rank(outline_of(tmp_path / name), count), rel=0.01
            )
    assert all(generated == trained for generated, trained in (each["fsdp2"] for each in seen))
    first, second = torch.load(tmp_path / "0-errors.pt")
    assert "Connection" in first and "no longer work together" in second


def test_ranks_that_cannot_share_the_heads_are_refused(tmp_path):
    served(**HEADS).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has 4 heads, which 3 ranks cannot share"):
        division_of(outline_of(tmp_path), 3)


def test_fit(tmp_path, capsys):
    """Llama 3 70B has 141 GB of weights, of which each rank holds the two tables of 2.1 GB whole."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes).save_pretrained(tmp_path)
    assert main(["fit", str(tmp_path)]) == 1
    assert "131.4 GiB of weights, and 320 KiB for each" in capsys.readouterr().out
    assert main(["fit", str(tmp_path), "--gpus", "4"]) == 0
    assert "35.8 GiB of weights, and 80 KiB for each" in capsys.readouterr().out
    assert main(["fit", str(tmp_path), "--gpus", "3"]) == 2
