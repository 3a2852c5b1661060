import functools

import pytest

from tests.conftest import checked_job
from tests.in_place.jobs import launch


@pytest.fixture(scope="session")
def bits_of(tmp_path_factory):
    """Each rank's final state in a run of in_place.py that nothing disturbs."""

    @functools.cache
    def run(*arguments, **flags):
        with checked_job(tmp_path_factory.mktemp("reference") / "job") as job:
            (node,) = launch(job, *arguments, members="a", nproc_per_node=4, **flags)
            assert node.exit_code() == 0 and len(job.digests()) == 4
            return job.digests()

    return run


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a small model."""
    transformers = pytest.importorskip("transformers")
    folder, sizes = tmp_path_factory.mktemp("base"), {"n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder
