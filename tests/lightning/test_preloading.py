"""A warm worker makes the random draw of Lightning's import where a new interpreter would. The packages are stubs."""

import subprocess
import sys

import pytest

WARM = """
import sys
from unittest import mock
from phalanx_launcher.zygote.preloaded import PreloadedModules
from phalanx_launcher.zygote.worker import PreloadFinder
preloaded = PreloadedModules({})
for name in ("earlier", "lightning"):
    preloaded.load(name)
sys.meta_path.insert(0, PreloadFinder(preloaded, mock.Mock(is_ours=False), sys.exit))
"""
PACKAGES = {
    "earlier.py": "",
    "rich/__init__.py": "",
    "rich/style.py": "import random; random.getrandbits(24)",
    "lightning/__init__.py": "import sys, rich.style, lightning.pytorch; sys.loads = getattr(sys, 'loads', 0) + 1",
    "lightning/pytorch.py": "Trainer = 1",
}


@pytest.mark.parametrize(
    "script",
    [
        "import earlier; random.seed(0); import lightning",
        "import earlier; random.seed(0); from lightning.pytorch import Trainer; import lightning",
        "random.seed(0); import lightning, earlier",
        "import earlier, lightning; random.seed(0); import lightning.pytorch",
    ],
)
def test_a_script_that_seeds_among_its_imports_draws_the_same_numbers(tmp_path, script):
    for name, text in PACKAGES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    script = f"import random, sys; {script}; print(random.random(), sys.loads)"
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", before + script], cwd=tmp_path, timeout=60)
        for before in ("", WARM)
    )
    assert warm == cold
