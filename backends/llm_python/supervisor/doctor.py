"""Makes every check of a start, remembering nothing, and announces what it finds.

Usage: python -m llm_python.supervisor.doctor MODEL_JSON
"""

import shutil
import sys
from pathlib import Path

from llm_python.contract.channel import private_folder
from llm_python.contract.errors import SetupError
from llm_python.contract.events import announce
from llm_python.contract.settings import load_settings
from llm_python.supervisor.supervisor import Supervisor


def examine(settings_file: Path) -> int:
    folder = private_folder()
    try:
        supervisor = Supervisor(load_settings(settings_file), folder, remember_passes=False)
    except SetupError as error:
        announce("error", str(error))
        return 1
    else:
        for name, value in supervisor.summary().items():
            announce("summary", f"{name}: {value}")
        supervisor.fleet.close()
        return 1 if supervisor.fleet.setup.replaced_ops else 0
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    sys.exit(examine(Path(sys.argv[1])))
