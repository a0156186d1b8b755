"""Run Python programs in a new process."""

import os
import subprocess
import sys


def run_python(program, **variables):
    """Run `program` with additional environment `variables`, assert that it succeeds, and return its stdout."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
