"""Which tensors an export takes from a checkpoint, and under which names."""

import dataclasses
import logging
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from phalanx_train.checkpoint.cold.store import ColdCheckpoint
from phalanx_train.errors import PhalanxError, UsageError
from phalanx_train.shards.gather import same
from phalanx_train.shards.layout import _DTYPES
from tests.export.saved import assert_same, captured, export, names, save
from tests.harness.machine import ROOT


class AppState:
    def __init__(self, model, optim):
        self.model, self.optim = model, optim

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optim), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"])


@dataclasses.dataclass
class Settings:
    depth: int


def trained(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("seen", torch.zeros(2))
    model.register_buffer("nothing", torch.zeros(0, 2))
    optim = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    model(torch.randn(4, 3)).square().sum().backward()
    optim.step()
    optim.zero_grad()
    return model, optim


def load(state, folder):
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.load(state, checkpoint_id=folder)
    return state


@pytest.mark.parametrize("flags", [[], ["--module=app"], ["--module=app/model"]])
@pytest.mark.parametrize("described", [True, False])
def test_the_model_in_a_stateful_is_found_with_rank_0s_buffers(tmp_path, flags, described):
    (model, optim), (replica, its_optim) = trained(), trained()
    replica[1].running_mean += 1
    replica.seen += described  # which only a description shows to be a buffer
    states = [captured(app=AppState(*each)) for each in ((model, optim), (replica, its_optim))]
    for state in () if described else states:
        state["__phalanx__"]["modules"] = {}  # as Phalanx 0.2.0 had it
    report = export(save(tmp_path / "cold", *states), tmp_path / "w.safetensors", *flags)
    assert report["module"] == "app/model"
    assert_same(load_file(report["file"]), model.state_dict())


def test_a_statefuls_weights_that_differ_between_ranks_are_refused(tmp_path):
    cold = save(tmp_path / "cold", *(captured(app=AppState(*trained(seed))) for seed in range(2)))
    for flags in ([], ["--format=dcp"]):
        with pytest.raises(PhalanxError, match="differs between ranks 0 and 1"):
            export(cold, tmp_path / "out", *flags)
    assert_same(load_file(export(cold, tmp_path / "out", "--ranks=1")["file"]), trained(1)[0].state_dict())


def test_any_dict_can_be_chosen_and_a_wrong_name_lists_the_models(tmp_path):
    first, second = trained(0)[0], trained(1)[0]
    tree = {"layers": [{"w": torch.ones(2)}, {"w": torch.zeros(2)}], "scale": torch.ones(1)}
    cold = save(tmp_path / "cold", captured(nets={"g": first, "a/d": second}, tree=tree, count=torch.ones(())))
    for flags in ([], ["--module=nets/h"], ["--module=count"]):
        with pytest.raises(UsageError, match=r"must name one of the modules in .*: nets/g, nets/a/d, tree$"):
            export(cold, tmp_path / "out", *flags)
    assert_same(load_file(export(cold, tmp_path / "d", "--module=nets/a/d")["file"]), second.state_dict())
    flat = {"layers.0.w": torch.ones(2), "layers.1.w": torch.zeros(2), "scale": torch.ones(1)}
    assert_same(load_file(export(cold, tmp_path / "t", "--module=tree")["file"]), flat)


def test_a_module_given_to_state_is_chosen_before_any_other(tmp_path):
    model = trained()[0]
    cold = save(tmp_path / "cold", captured(ema=AppState(*trained(1)), best=trained(2)[0].state_dict(), net=model))
    assert export(cold, tmp_path / "out")["module"] == "net"


def test_weights_at_the_top_lose_the_prefixes_of_their_wrappers(tmp_path):
    model, optim = trained()
    state = {f"_orig_mod.module.{key}": each for key, each in model.state_dict().items()}
    state |= {"optimizer": {"state.0.weight.exp_avg": torch.ones(3), "param_groups.0.weight.lr": 0.1}}
    state |= {"other": optim.state_dict(), "train_state": {"loss": torch.ones(())}}
    report = export(save(tmp_path / "cold", state), tmp_path / "out")
    assert report["module"] == "."
    assert_same(load_file(report["file"]), model.state_dict())


def test_every_dtype_keeps_its_bits(tmp_path):
    bits = {str(dtype): (torch.arange(16) % 2).to(torch.uint8).view(dtype) for dtype in _DTYPES.values()}
    cold = save(tmp_path / "cold", captured(values=bits))
    export(cold, tmp_path / "dcp", "--module=values", "--format=dcp")
    empty = {key: torch.zeros_like(each) for key, each in bits.items()}
    for found in (load(empty, tmp_path / "dcp"), load_file(export(cold, tmp_path / "w", "--module=values")["file"])):
        assert found.keys() == bits.keys() and all(same(found[key], bits[key]) for key in bits)


def test_dcp_loads_the_whole_state_into_a_stateful(tmp_path, caplog):
    app = AppState(*trained())
    values = [
        {f"rank {rank}": bytes([rank]), "pair": (torch.ones(2), 3), "path": Path("a"), "settings": Settings(1)}
        for rank in range(2)
    ]
    cold = save(tmp_path / "cold", *(captured(app=app, values=each) for each in values))
    with caplog.at_level(logging.WARNING), mock.patch.object(logging.getLogger("phalanx_train"), "propagate", True):
        report = export(cold, tmp_path / "out", "--format=dcp", "--max-file-size=100")
    assert caplog.messages == ["left out, since only the script can load them: values.settings"]
    assert len(report["files"]) > 3 and names(tmp_path / "out") == sorted(Path(each).name for each in report["files"])

    other, loaded = AppState(*trained(1)), dict.fromkeys(["rank 0", "rank 1", "pair", "path"])
    load({"app": other, "values": loaded}, tmp_path / "out")
    assert_same(other.model.state_dict(), app.model.state_dict())
    assert_same(other.optim.state_dict()["state"], app.optim.state_dict()["state"])
    assert other.optim.param_groups[0]["lr"] == 0.1
    assert (loaded["rank 0"], loaded["rank 1"], loaded["path"]) == (b"\0", b"\1", Path("a"))
    assert loaded["pair"][0].tolist() == [1, 1]


def test_dcp_loads_one_module_as_a_state_dict(tmp_path):
    model, optim = trained()
    export(save(tmp_path / "cold", captured(net=model, optim=optim)), tmp_path / "out", "--format=dcp", "--module=net")
    assert_same(load(trained(1)[0].state_dict(), tmp_path / "out"), model.state_dict())


def test_dcp_takes_each_pipeline_stages_layers_and_refuses_optimizers_that_collide(tmp_path):
    stages = [nn.ModuleDict({str(index): trained(index)[0]}) for index in range(2)]
    export(save(tmp_path / "a", *(captured(net=each) for each in stages), pp=2), tmp_path / "out", "--format=dcp")
    whole = nn.ModuleDict({str(index): trained(5)[0] for index in range(2)})
    load({"net": whole}, tmp_path / "out")
    assert_same(whole.state_dict(), stages[0].state_dict() | stages[1].state_dict())
    states = [captured(net=each, optim=trained(index)[1]) for index, each in enumerate(stages)]
    with pytest.raises(PhalanxError, match=r"two pipeline stages have different tensors named optim\.state\.0\."):
        export(save(tmp_path / "b", *states, pp=2), tmp_path / "collides", "--format=dcp")
    assert not (tmp_path / "collides").exists()


@pytest.mark.parametrize(("version", "module"), [("version-1", "sharded"), ("version-2", "model")])
def test_a_stored_checkpoint_exports_to_dcp(tmp_path, version, module):
    cold = ROOT / "tests/cold" / version
    weights = load_file(export(cold, tmp_path / "weights", "--module", module)["file"])
    export(cold, tmp_path / "out", "--format=dcp")
    empty = {key: torch.zeros_like(each) for key, each in weights.items()}
    assert_same(load({module: empty}, tmp_path / "out")[module], weights)


def test_a_shard_that_reads_differently_after_its_check_is_refused(tmp_path, monkeypatch):
    cold, read = save(tmp_path / "cold", captured(net=nn.Linear(300, 300, bias=False))), ColdCheckpoint.read
    size = next(cold.glob("rank-*")).stat().st_size

    def unreliable(checkpoint, rank, offset, into):
        read(checkpoint, rank, offset, into)
        calls.append(len(into))
        if len(calls) > 1 and len(into) > size // 2:  # the weight, and not the header or the tree
            into[size // 2] ^= 1

    calls = []
    monkeypatch.setattr(ColdCheckpoint, "read", unreliable)
    with pytest.raises(PhalanxError, match=re.escape(f"{cold}/rank-00000") + ".* is corrupt"):
        export(cold, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["a part", "a part and the whole"])
def test_a_ckpt_file_has_the_names_of_the_lightning_module_with_its_compiled_parts(tmp_path, whole):
    module = nn.ModuleDict({"net": torch.compile(nn.Linear(2, 2), backend="eager"), "head": nn.Linear(2, 1)})
    model = torch.compile(module, backend="eager") if whole else module
    export(save(tmp_path / "cold", captured(model=model, trainer={"export": ({}, [])})), tmp_path / "net.ckpt")
    assert_same(torch.load(tmp_path / "net.ckpt")["state_dict"], module.state_dict())
