import subprocess
import sys

import pytest

from bulkhead.repository import backend_entry_point, repository_files, write_files
from llm_python.contract.errors import SetupError
from llm_python.contract.settings import Settings
from testbed.server import ROOT


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_the_checked_in_repository_and_backend_are_the_generated_ones():
    assert contents(ROOT / "model_repository") == repository_files(Settings()), "run scripts/reference.py"
    assert (ROOT / "backends/llm_python/model.py").read_text() == backend_entry_point()


def test_nothing_is_written_if_anything_would_be_overwritten(tmp_path):
    (tmp_path / "postprocessing").mkdir()
    (tmp_path / "postprocessing/config.pbtxt").write_text("mine")
    with pytest.raises(SetupError, match=r"config\.pbtxt exists and differs"):
        write_files(tmp_path, repository_files(Settings()))
    assert contents(tmp_path) == {"postprocessing/config.pbtxt": "mine"}


def test_the_command_line_starts_without_torch():
    code = "import sys, bulkhead.cli, bulkhead.launcher; print({'torch', 'transformers', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
