"""A saved model gives the results of sentence-transformers, or is refused with the file at fault."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file

import stretto
from stretto._serving.encoding import files
from tests.support.encoders import WIDTH, encoder, tokenizer
from tests.support.slow import slow

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = [
    "A Cat sits on the mat.",
    "",
    "GRÖSSE 文字",
    " x ",
    "This one is longer than the limit of forty tokens.",
]
MODES = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """A model that is loaded by name would otherwise go to a GPU, in bf16."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer(has_types=model.config.model_type == "bert", model_max_length=40).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    plain, folder = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("saved")
    parts = [
        modules.Transformer(save(encoder(), plain)),
        modules.Pooling(WIDTH, MODES),
        modules.Dense(6 * WIDTH, 24),
        modules.Dropout(),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(16),
        modules.Normalize(),
    ]
    prompts = {"query": "Query: ", "document": "Text: "}
    model = library.SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document")
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_as_the_library(folder, engine=None, **options):
    expected = library.SentenceTransformer(str(folder)).encode(TEXTS, convert_to_tensor=True, **options)
    engine = engine or stretto.Engine(folder)
    torch.testing.assert_close(engine.embed(TEXTS, truncate=True, **options), expected)
    assert engine.encoder.width == expected.shape[1]


@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}, {"prompt": ""}], ids=str)
def test_the_current_layout(saved, options):
    assert_as_the_library(saved, **options)


def test_pooling_without_the_prompt_and_shortened_vectors(folder):
    change(folder / POOLING, include_prompt=False)
    change(folder / MODEL, truncate_dim=10)
    assert_as_the_library(folder)


def test_the_oldest_layout(folder):
    inner = folder / "0_Transformer"
    inner.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).rename(inner / name)
    for name in (MODEL, TRANSFORMER):
        (folder / name).unlink()
    (inner / "sentence_roberta_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    flags = [
        "lasttoken",
        "weightedmean_tokens",
        "mean_sqrt_len_tokens",
        "mean_tokens",
        "max_tokens",
        "cls_token",
    ]
    pooling = {"word_embedding_dimension": WIDTH, **{f"pooling_mode_{each}": True for each in flags}}
    (folder / POOLING).write_text(json.dumps(pooling))
    torch.save(load_file(folder / "2_Dense/model.safetensors"), folder / "2_Dense/pytorch_model.bin")
    (folder / "2_Dense/model.safetensors").unlink()
    shutil.rmtree(folder / "6_Normalize")  # Git keeps no empty folder.
    entries = json.loads((folder / "modules.json").read_text())
    entries[0]["path"] = inner.name
    for each in entries:
        each["type"] = "sentence_transformers.models." + each["type"].rpartition(".")[2]
    (folder / "modules.json").write_text(json.dumps(entries))
    assert_as_the_library(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_a_windows_editor(saved, folder, encoding):
    for name in (MODEL, TRANSFORMER, POOLING, "modules.json"):
        (folder / name).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")
    assert_as_the_library(saved, stretto.Engine(folder))


def test_a_model_object_takes_its_settings_from_its_files(saved, folder):
    model = transformers.AutoModel.from_pretrained(folder)
    assert_as_the_library(saved, stretto.Engine(model, folder))
    shutil.rmtree(folder)
    with pytest.raises(OSError, match="whose files say how to pool"):
        stretto.Engine(model)
    with pytest.raises(TypeError, match="the folder that you save it to"):
        stretto.Engine(library.SentenceTransformer(str(saved)))


@pytest.mark.parametrize("family", ["bert", slow("t5")])
def test_a_model_without_the_files(tmp_path, family):
    assert_as_the_library(save(encoder(family), tmp_path))


@pytest.mark.slow
def test_a_decoder_that_is_saved_as_a_language_model(tmp_path):
    """That is how Qwen3-Embedding comes."""
    save(encoder("qwen3"), tmp_path)
    parts = [modules.Transformer(str(tmp_path)), modules.Pooling(WIDTH, "lasttoken"), modules.Normalize()]
    library.SentenceTransformer(modules=parts).save(str(tmp_path), create_model_card=False)
    (tmp_path / TRANSFORMER).unlink()
    change(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    change(tmp_path / "tokenizer_config.json", padding_side="left", chat_template="{{ messages }}")
    assert_as_the_library(tmp_path)


@pytest.mark.parametrize("has_classifier", [True, False])
def test_a_saved_cross_encoder(tmp_path, has_classifier):
    prompts = {"prompts": {"ask": "Q: "}, "default_prompt_name": "ask"}
    if has_classifier:
        reference = library.CrossEncoder(save(encoder(kind="rerank"), tmp_path), **prompts)
    else:
        score = modules.Dense(WIDTH, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
        parts = [modules.Transformer(save(encoder(), tmp_path)), modules.Pooling(WIDTH, "cls"), score]
        reference = library.CrossEncoder(modules=parts, **prompts)
    reference.save(str(tmp_path), create_model_card=False)
    expected = reference.predict([("Which?", each) for each in TEXTS], convert_to_tensor=True)
    found = stretto.Engine(tmp_path).rerank("Which?", TEXTS, truncate=True)
    torch.testing.assert_close(torch.tensor(found), expected)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (MODEL, {"model_type": "SparseEncoder"}, "`model_type` is 'SparseEncoder', which Engine does not"),
        (MODEL, {"default_prompt_name": "other"}, "`default_prompt_name` is 'other'"),
        (MODEL, {"from_the_future": False}, "`from_the_future` is False"),
        (TRANSFORMER, {"max_seq_length": "128"}, "`max_seq_length` is '128', but must be of type int"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "`transformer_task` is 'fill-mask'"),
        (TRANSFORMER, {"modality_config": {"message": {}}}, "`modality_config` is"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 5}}}, "`processing_kwargs` is"),
        (POOLING, {"pooling_mode": "median"}, f"{POOLING} .*`pooling_mode` is 'median'"),
        (POOLING, {"pooling_mode": "mean"}, "`in_features` is 384, but the module before it gives 64"),
        (DENSE, {"activation_function": "os.abort"}, "`activation_function` is 'os.abort'"),
        (DENSE, {"module_input_name": "token_embeddings"}, "`module_input_name` is 'token_embeddings'"),
        (DENSE, {"bias": False}, "do not fit the weights"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own, which is never run"),
        ("config.json", {"num_hidden_layers": 3}, "lacks 16 weights of BertModel"),
    ],
)
def test_what_is_not_implemented_is_refused(folder, file, changes, message):
    change(folder / file, **changes)
    with pytest.raises(ValueError, match=message):
        stretto.Engine(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "own_code.Pooling"}, "`type` is 'own_code.Pooling'"),
        ({"type": "sentence_transformers.models.CNN"}, "`type` is 'sentence_transformers.models.CNN'"),
        ({"type": "sentence_transformers.models.Normalize"}, "list of modules"),
        ({"kwargs": ["task"]}, "`kwargs` is"),
        ({"path": "../elsewhere"}, "outside it"),
        ({"path": "elsewhere"}, "the file is missing"),
    ],
)
def test_a_module_that_is_not_implemented(folder, changes, message):
    entries = json.loads((folder / "modules.json").read_text())
    entries[1] |= changes
    (folder / "modules.json").write_text(json.dumps(entries))
    with pytest.raises(ValueError, match=message):
        stretto.Engine(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", "[{", "modules.json of .* is not valid JSON"),
        (POOLING, "[]", "holds a list"),
        ("2_Dense/model.safetensors", "version https://git-lfs", "pointer of Git LFS"),
        ("adapter_config.json", "{}", "holds a PEFT adapter"),
    ],
)
def test_a_damaged_file(folder, file, content, message):
    (folder / file).write_text(content)
    with pytest.raises(ValueError, match=message):
        stretto.Engine(folder)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_runs_nothing(folder):
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save({"linear.weight": Touches(folder / "ran")}, folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        stretto.Engine(folder)
    assert not (folder / "ran").exists()


def test_a_folder_without_a_vocabulary(tmp_path):
    encoder().save_pretrained(tmp_path)
    assert stretto.Engine(tmp_path).tokenizer is None
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    with pytest.raises(ValueError, match=r"has no vocabulary|instantiate"):
        stretto.Engine(tmp_path)


def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(saved, monkeypatch, tmp_path):
    def download(name, file):
        if file == "modules.json":
            raise LocalEntryNotFoundError("no connection") from ConnectionError()
        return saved / file

    monkeypatch.setattr(files, "hf_hub_download", download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=r"modules\.json of someone/model is not in the cache"):
        stretto.Engine("someone/model")
