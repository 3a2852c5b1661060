import textwrap

import pytest

from phalanx_train.topology.compiler import compile_files


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes files named a, b, c and so on, so that only their content tells their format."""
    monkeypatch.chdir(tmp_path)

    def save(*contents):
        names = list("abcdefgh"[: len(contents)])
        for name, content in zip(names, contents, strict=True):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return names

    return save


@pytest.fixture
def compiled(save):
    return lambda *contents: compile_files(save(*contents))


@pytest.fixture
def nodes(compiled):
    return lambda *contents: {node.name: node for node in compiled(*contents).nodes}


@pytest.fixture
def paths(nodes):
    return lambda *contents: {name: "/".join(node.path) for name, node in nodes(*contents).items()}
