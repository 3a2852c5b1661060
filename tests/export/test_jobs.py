"""Real jobs on three ranks, whose exports are loaded by PEFT, DCP and safetensors."""

import pytest
import torch
from safetensors.torch import load_file

from tests.conftest import checked_job
from tests.export.saved import ADAPTER_FILES, assert_same, export, names, pretrained
from tests.harness.releases import needs_fsdp_on_cpu

pytestmark = pytest.mark.slow


def run(folder, script, *arguments, ranks=3):
    """The cold folder, and what the script has saved of its final state."""
    with checked_job(folder) as job:
        job.configure(script, *arguments, nproc_per_node=ranks, cold_dir=folder / "cold")
        assert job.start("a").exit_code(240) == 0
    return folder / "cold", torch.load(folder / "expected.pt")


@pytest.fixture(scope="module")
def loop(tmp_path_factory, base):
    return run(tmp_path_factory.mktemp("loop") / "job", "exported.py", "loop", base)


def loaded_by_peft(folder, base):
    from peft import PeftModel

    return PeftModel.from_pretrained(pretrained(base), folder).state_dict()


@needs_fsdp_on_cpu
def test_a_statefuls_model_under_fsdp2_is_exported_whole(loop, tmp_path):
    cold, expected = loop
    assert_same(load_file(export(cold, tmp_path, "--module=app")["file"]), expected["app"]["model"])


@needs_fsdp_on_cpu
@pytest.mark.parametrize("module", ["tuned", "sharded"])
def test_peft_loads_a_loops_adapter_from_under_ddp_and_from_a_stateful_under_fsdp2(loop, base, tmp_path, module):
    cold, expected = loop
    export(cold, tmp_path, "--module", module)
    assert names(tmp_path) == ADAPTER_FILES
    assert_same(loaded_by_peft(tmp_path, base), expected[module])


@needs_fsdp_on_cpu
def test_dcp_loads_fsdp2_on_three_ranks_into_tensor_parallelism_on_two(loop, tmp_path):
    cold, expected = loop
    export(cold, tmp_path / "out", "--format=dcp", "--max-file-size=2KB")
    _, loaded = run(tmp_path / "job", "exported.py", "load", tmp_path / "out", ranks=2)
    assert_same(loaded["model"], expected["app"]["model"])
    assert_same(loaded["optim"]["state"], expected["app"]["optim"]["state"])
    assert loaded["optim"]["param_groups"] == expected["app"]["optim"]["param_groups"]


def test_the_trainer_callbacks_adapter_loads_in_each_way(base, tmp_path):
    from peft import AutoPeftModelForCausalLM

    cold, expected = run(tmp_path / "job", "exported.py", "trainer", base)
    export(cold, out := tmp_path / "out")
    export(cold, out, "--force")
    assert_same(loaded_by_peft(out, base), expected)
    assert_same(AutoPeftModelForCausalLM.from_pretrained(out).state_dict(), expected)
    assert_same(
        pretrained(out).state_dict(), {key.removeprefix("base_model.model."): expected[key] for key in expected}
    )
    own_names = load_file(out / "model.safetensors")
    assert_same(own_names, {key: each for key, each in expected.items() if ".default." in key})
