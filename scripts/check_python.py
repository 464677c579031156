"""Says why this Python will not do, before anything is downloaded. It has to run on old Pythons too."""

import importlib.util
import os
import sys
import sysconfig


def problem() -> str:
    version = ".".join(map(str, sys.version_info[:2]))
    if sys.platform != "linux":
        return "this is not Linux, and tritonserver runs on nothing else"
    if version not in ("3.11", "3.12"):
        return "it is version " + version
    if importlib.util.find_spec("ensurepip") is None:
        return "it cannot make virtual environments; on Debian or Ubuntu, install python" + version + "-venv"
    library = "libpython" + version + ".so.1.0"
    folders = [sysconfig.get_config_var("LIBDIR"), os.path.join(sys.base_prefix, "lib")]
    if not any(os.path.exists(os.path.join(folder, library)) for folder in folders):
        return "it has no " + library + ", which Triton needs; on Debian or Ubuntu, install libpython" + version
    return ""


if __name__ == "__main__":
    sys.exit(sys.executable + " will not do: " + problem() if problem() else 0)
