"""A short-lived process that turns a model id into the path of its record, and prints that or the reason why not.

Usage: python -m llm_python.models.resolve MODEL_ID REVISION [refresh]

Only a model's first use imports transformers, and with it torch.
"""

import fcntl
import hashlib
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from llm_python.contract.errors import SetupError
from llm_python.contract.settings import cache_folder
from llm_python.models.hub import locate


def resolve(model_id: str, revision: str | None, refresh: bool) -> Path:
    records = cache_folder("records")
    with (records / hashlib.sha256(model_id.encode()).hexdigest()[:16]).with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the three steps start at once
        folder, weights = locate(model_id, revision, refresh)
        record = records / _fingerprint(folder)
        if not record.exists():
            from llm_python.models.describe import write_record

            draft = Path(tempfile.mkdtemp(dir=records))
            try:
                write_record(folder, weights, draft)
                if not record.exists():
                    draft.chmod(0o755)
                    draft.rename(record)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return record


def _fingerprint(folder: Path) -> str:
    """Changes with the model's files, and with the code that reads them."""
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in folder.iterdir() if path.is_file()]
    package = Path(__file__).parent.parent
    code = [path.read_bytes() for path in (*sorted(package.glob("models/*.py")), package / "text/record.py")]
    return hashlib.sha256(repr((sorted(files), code, metadata.version("transformers"))).encode()).hexdigest()[:32]


if __name__ == "__main__":
    try:
        print(resolve(sys.argv[1], sys.argv[2] or None, refresh=len(sys.argv) > 3))
    except (SetupError, OSError) as error:
        print(error)
        sys.exit(1)
