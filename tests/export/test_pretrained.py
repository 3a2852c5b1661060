"""Exports of Hugging Face and PEFT models, loaded by those libraries."""

import json
import logging
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from phalanx_train.errors import UsageError
from phalanx_train.worker.contents.tracked import TrackedObjects
from tests.export.saved import ADAPTER_FILES, assert_same, captured, export, names, pretrained, save

pytestmark = pytest.mark.slow  # for the imports

LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_()
    return model.eval()


def with_lora(model, **options):
    import peft

    return trained(peft.get_peft_model(model, peft.LoraConfig(**LORA | options)))


def assert_loads(folder, base_model, expected):
    from peft import PeftModel

    assert_same(PeftModel.from_pretrained(base_model, folder).state_dict(), expected.state_dict())


def test_from_pretrained_loads_numbered_files_and_ties_the_weights_again(base, tmp_path):
    model = trained(pretrained(base).bfloat16())
    report = export(
        save(tmp_path / "cold", captured(models={"policy": model})), tmp_path / "out", "--max-file-size=500"
    )
    assert len(report["files"]) > 4
    loaded, problems = pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(problems.values()) and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LoraConfig", LORA),
        ("LoraConfig", LORA | {"task_type": "CAUSAL_LM", "use_dora": True, "modules_to_save": ["norm"]}),
        ("LoraConfig", LORA | {"trainable_token_indices": [1, 2], "rank_pattern": {"v_proj": 3}}),
        ("IA3Config", {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]}),
        ("VeraConfig", LORA),
        ("LoHaConfig", LORA),
    ],
)
def test_an_adapter_folder_is_what_peft_would_save(base, tmp_path, kind, options):
    import peft

    model = trained(peft.get_peft_model(pretrained(base), getattr(peft, kind)(**options)))
    export(save(tmp_path / "cold", captured(model=model)), out := tmp_path / "out", "--max-file-size=100")
    model.save_pretrained(own := tmp_path / "own")
    assert names(out) == ADAPTER_FILES
    assert_same(load_file(out / ADAPTER_FILES[1]), load_file(own / ADAPTER_FILES[1]))
    assert peft.PeftConfig.from_pretrained(out) == peft.PeftConfig.from_pretrained(own)
    assert_loads(out, pretrained(base), model)


def test_an_adapter_brings_a_resized_embedding_and_a_weight_that_was_unfrozen_later(base, tmp_path):
    model = with_lora(pretrained(base, tokens=24))
    tracked = TrackedObjects({"model": model})
    tracked.capture(1)
    model.get_base_model().model.norm.requires_grad_()
    trained(model)
    export(save(tmp_path / "cold", tracked.capture(2)), tmp_path / "out")
    assert_loads(tmp_path / "out", pretrained(base, tokens=24), model)
    assert len(load_file(tmp_path / "out" / ADAPTER_FILES[1])) == 8 + 3


def test_an_adapter_brings_the_statistics_of_its_base_models_batch_norm(tmp_path):
    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    model = with_lora(net(), target_modules=["0"])
    model.train()(torch.randn(4, 3))
    export(save(tmp_path / "cold", captured(model=model)), tmp_path / "out")
    assert_loads(tmp_path / "out", net(), model)


def test_each_further_adapter_has_a_folder(base, tmp_path):
    import peft

    model = with_lora(pretrained(base))
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["k_proj"], init_lora_weights=False))
    export(save(tmp_path / "cold", captured(model=model)), tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(pretrained(base), tmp_path / "out")
    loaded.load_adapter(tmp_path / "out" / "second", "second")
    assert_same(loaded.state_dict(), model.state_dict())


def test_an_adapter_that_transformers_added_loads_by_the_base_models_name(base, tmp_path):
    import peft

    (model := pretrained(base)).add_adapter(peft.LoraConfig(**LORA))
    export(save(tmp_path / "cold", captured(model=trained(model))), tmp_path / "out")
    assert_same(pretrained(tmp_path / "out").state_dict(), model.state_dict())


def test_an_adapter_never_replaces_its_base_model_and_a_file_has_the_models_own_names(base, tmp_path):
    model, before = with_lora(pretrained(base)), names(base)
    cold = save(tmp_path / "cold", captured(model=model))
    with pytest.raises(UsageError, match="would mix a whole model and an adapter"):
        export(cold, base, "--force")
    assert names(base) == before
    assert_same(load_file(export(cold, tmp_path / "w.safetensors")["file"]), model.state_dict())


def test_force_does_not_delete_a_whole_model_without_a_config_for_an_adapter(base, tmp_path):
    export(save(tmp_path / "whole", captured(model=nn.Linear(2, 2))), out := tmp_path / "out")
    with pytest.raises(UsageError, match=r"has model\.safetensors, and from_pretrained would mix"):
        export(save(tmp_path / "cold", captured(model=with_lora(pretrained(base)))), out, "--force")
    assert names(out) == ["model.safetensors"]


def test_a_method_whose_file_peft_computes_is_exported_under_the_models_names(base, tmp_path, caplog):
    import peft

    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    model = trained(peft.get_peft_model(pretrained(base), config))
    with mock.patch.object(logging.getLogger("phalanx_train"), "propagate", True):
        export(save(tmp_path / "cold", captured(model=model)), tmp_path / "out")
    assert "no adapter folder, since PEFT computes the file of a PromptEncoderConfig" in caplog.text
    assert names(tmp_path / "out") == ["model.safetensors"]
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), model.state_dict())


def test_a_config_that_is_there_is_replaced_only_by_force(base, tmp_path):
    cold = save(tmp_path / "cold", captured(model=pretrained(base)))
    (config := tmp_path / "config.json").write_text("{}")
    export(cold, tmp_path)
    assert config.read_text() == "{}"
    export(cold, tmp_path, "--force")
    assert json.loads(config.read_text())["architectures"] == ["LlamaForCausalLM"]
