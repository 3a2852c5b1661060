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
