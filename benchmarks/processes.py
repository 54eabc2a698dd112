"""Runs a command as a process of its own, for its time and its peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time


def measure(*command):
    """With whatever the command printed as JSON on its last line."""
    # Offline, so that no peer waits on the hub and nnsight reaches no server. Our first run downloads the models.
    offline = {} if command[0] == sys.executable else {"HF_HUB_OFFLINE": "1", "NDIF_HOST": "http://127.0.0.1:9"}
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | offline)
        last = process.stdout.read().splitlines()[-1:]
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            errors.seek(0)
            raise SystemExit(f"{command} failed:\n{errors.read()[-3000:]}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return (json.loads(last[0]) if last[0].startswith("{") else {}) | {"process": seconds, "memory": megabytes}
