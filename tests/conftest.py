import contextlib
import re
import signal

import pytest
from hypothesis import settings

from tests.harness.etcd import Etcd
from tests.harness.history import changes_of
from tests.harness.job import SCRIPTS, Job
from tests.harness.machine import tool
from tests.specs.trace import History, validate

pytest.register_assert_rewrite("tests.drop_in.twins")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

STEPS = 20

# Under nohup, or in the background of a script, agents would inherit these as ignored. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Refuses an id in `slow(but=...)` that names no case, since a renamed case would leave CI unnoticed."""
    made = yield
    cases = made if isinstance(made, list) else []
    if cases and (slow := cases[0].get_closest_marker("slow")) and slow.kwargs:
        unknown = set(slow.kwargs["but"]) - {case.callspec.id for case in cases}
        assert not unknown, f"{cases[0].originalname} has no case {unknown}"
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (slow := item.get_closest_marker("slow")) and slow.kwargs and item.callspec.id in slow.kwargs["but"]:
            item.own_markers.remove(slow)
    # Idle workers steal from the end of a queue, and each would run the Trainer's shared job again.
    items.sort(key=lambda item: item.path.name != "test_trainer.py")


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd"), 1) as cluster:
        yield cluster


@pytest.fixture
def etcd_of_three(tmp_path):
    with Etcd(tmp_path, 3) as cluster:
        yield cluster


@contextlib.contextmanager
def checked_job(folder, endpoint=None, fork=True):
    """A job that must leave no process behind, and in which no agent may show a traceback."""
    folder.mkdir()
    job = Job(folder, endpoint, fork)
    try:
        yield job
    finally:
        survivors = job.close()
        for node in job.nodes:
            print(f"---- {node.name} ----\n{node.log}")
    assert not survivors
    for node in job.nodes:
        # A worker's traceback starts in its script; one of an agent or a zygote starts anywhere else.
        starts = re.findall(r"^Traceback .*\n  File \"(.*?)\"", node.log, re.MULTILINE)
        others = (str(SCRIPTS), str(folder), "<frozen runpy>", tool("torchrun"))
        assert all(start.startswith(others) for start in starts), node.log


@pytest.fixture(scope="session")
def histories():
    """What each test's jobs wrote to etcd. TLC checks it all against the spec once the tests have run."""
    by_test = {}
    yield by_test
    if by_test:
        divergence = validate(list(by_test.values()))
        assert not divergence, f"{list(by_test)[divergence.history]}: {divergence}"


@pytest.fixture
def make_job(tmp_path, histories, request):
    jobs = []
    fork = request.path.name not in ("test_warm_start.py", "test_command_lines.py")  # they test how processes start

    def make(endpoint=None):
        jobs.append(stack.enter_context(checked_job(tmp_path / f"job{len(jobs)}", endpoint, fork)))
        return jobs[-1]

    with contextlib.ExitStack() as stack:
        yield make
    if on_etcd := [job for job in jobs if job.began_at]:
        histories[request.node.name] = History(changes_of(on_etcd))


@pytest.fixture
def job(make_job):
    """On the embedded store."""
    return make_job()


@pytest.fixture(params=[pytest.param("embedded", marks=pytest.mark.campaign), "etcd"])
def job_on_either_store(request, make_job):
    """CI takes etcd, whose history TLC checks; most other tests are on the embedded store."""
    return make_job(request.getfixturevalue("etcd").endpoint if request.param == "etcd" else None)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """Each rank's final state when train.py runs on four ranks under torchrun, where State only counts."""
    with checked_job(tmp_path_factory.mktemp("reference") / "job") as job:
        flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
        assert job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / "train.py", STEPS]).exit_code() == 0
        assert len(set(job.digests().values())) == 4
        return job.digests()
