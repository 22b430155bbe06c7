import os
import subprocess
import sys


def run_cli(*arguments, **settings):
    command = [sys.executable, "-m", "fourclick", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
