"""Model folders as people have them: equal to transformers, or refused with the cause."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_python.contract.errors import SetupError
from llm_python.contract.jobs import Job, Sampling
from llm_python.models.architecture import read_architecture
from llm_python.models.hub import locate
from llm_python.models.resolve import resolve
from llm_python.models.shard import plan_shard
from llm_python.text.record import read_record
from testbed.checkpoints import VOCABULARY, write_tiny
from testbed.engine import LocalEngine

JOBS = [Job([5, 6, 7], 8, Sampling(log_probs=True))]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_head_may_be_stored_twice_or_under_either_name(tiny, tmp_path, keep_embedding):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    take = dict.get if keep_embedding else dict.pop
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": take(tensors, "model.embed_tokens.weight")}))
    engine = LocalEngine(folder)
    assert engine.run(JOBS) == LocalEngine(tiny("qwen2")).run(JOBS)
    assert engine.runner.decoder.head is engine.runner.decoder.embedding


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop("model.layers.1.mlp.up_proj.bias"), "lacks the tensor layers.1.mlp.up_proj.bias"),
        (lambda t: t.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda t: t.update({"model.layers.0.adapter.weight": torch.ones(1)}), "does not call for.*adapter"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"norm.weight is float32 \[3\].*\[72\]"),
    ],
)
def test_every_tensor_is_accounted_for(folder, edit, cause):
    edit_tensors(folder, edit)
    with pytest.raises(SetupError, match=cause):
        LocalEngine(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; these are: llama, mistral"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes': these are supported: gptq, awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits 3: these are supported: 4, 8"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "GEMV"}}, "version 'gemv'"),
        ({"compression_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}}, "rotates"),
        ({"model_type": "llava", "mm_vision_tower": "clip"}, "training code's layout"),
    ],
)
def test_an_unknown_config_is_refused_by_name(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SetupError, match=cause):
        LocalEngine(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.safetensors", "cut short"),
        ("config.json", "cannot read"),
        ("generation_config.json", "cannot read"),
        ("tokenizer.json", "tokenizer"),
    ],
)
def test_a_truncated_file_is_named(folder, name, cause):
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(SetupError, match=cause):
        LocalEngine(folder)


@pytest.mark.parametrize("archive", [True, False], ids=["zip", "before torch 1.6"])
def test_pytorchs_own_format_loads(tiny, folder, archive):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{number % 2}.bin" if archive else "pytorch_model.bin" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        held = {name: tensors[name].clone() for name in files if files[name] == file}
        torch.save(held, folder / file, _use_new_zipfile_serialization=archive)
    if archive:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    assert LocalEngine(folder).run(JOBS) == LocalEngine(tiny("llama")).run(JOBS)


@pytest.mark.parametrize("published", [["pytorch_model.bin"], ["model.safetensors", "pytorch_model.bin"]])
def test_only_the_best_weights_are_fetched(tiny, tmp_path, monkeypatch, published):
    def snapshot_download(model_id, allow_patterns, **_):
        for name in {"config.json", *published} & {*allow_patterns}:
            shutil.copy(tiny() / "config.json", tmp_path / name)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert locate("someone/model", None, refresh=True) == (tmp_path, [tmp_path / published[0]])
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", published[0]}


@pytest.mark.parametrize("published", ["model.safetensors", "part.safetensors"])
def test_an_index_counts_only_where_the_hub_has_its_shards(tiny, tmp_path, monkeypatch, published):
    def snapshot_download(model_id, allow_patterns, **_):
        for name in {"config.json", published} & {*allow_patterns}:
            shutil.copy(tiny() / "config.json", tmp_path / name)
        return tmp_path

    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "part.safetensors"}}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert locate("someone/model", None, refresh=True) == (tmp_path, [tmp_path / published])


def test_code_in_a_pytorch_file_is_refused_and_not_run(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"no model\.safetensors and no pytorch_model\.bin"):
        LocalEngine(folder)
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="holds more than tensors"):
        LocalEngine(folder)
    assert not (tmp_path / "made").exists()


def test_all_eos_ids_count_and_an_edit_is_noticed(folder):
    assert read_record(resolve(str(folder), None, False)).eos_ids == (2,)
    edit_json(folder / "generation_config.json", eos_token_id=[9, 7], max_new_tokens=0)  # which transformers refuses
    assert read_record(resolve(str(folder), None, False)).eos_ids == (2, 7, 9)


def test_embedding_rows_past_the_tokenizer_are_never_sampled(tmp_path):
    engine = LocalEngine(write_tiny(tmp_path, "llama", vocab_size=4 * VOCABULARY))
    (tokens,) = engine.run([Job([5], 300, Sampling(temperature=100, log_probs=True, top_logprobs=5))])
    assert 390 < max(i for token in tokens for i in (token.id, *dict(token.top))) < VOCABULARY


def test_ranks_share_out_every_head_once_and_no_more_ranks_than_heads_are_taken(tiny):
    model = read_architecture(str(resolve(str(tiny()), None, False)))
    for ranks in range(1, 7):
        assert [head for rank in range(ranks) for head in plan_shard(model, rank, ranks).heads] == list(range(6))
    with pytest.raises(SetupError, match="num_shard is 7: the limit is 6"):
        plan_shard(model, 0, 7)


def test_a_name_that_is_neither_folder_nor_model_is_refused(tmp_path):
    with pytest.raises(SetupError, match="no folder"):
        resolve(str(tmp_path / "absent"), None, False)
