"""Runs each workload in each tool, one process at a time; checks that they agree; and prints the ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
WORKLOADS = ["ioi_heads", "ioi_residual", "last_token_heads", "mixed_rows", "das", "steering", "plain_forward"]
PEERS = ["transformer_lens", "nnsight", "plain_loop", "tuned_loop"]


def measure(*command):
    # Offline, so that no tool waits on the hub and nnsight reaches no server. Our first run downloads the models.
    offline = {} if command[0] == sys.executable else {"HF_HUB_OFFLINE": "1", "NDIF_HOST": "http://127.0.0.1:9"}
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | offline)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            errors.seek(0)
            raise SystemExit(f"{command} failed:\n{errors.read()[-3000:]}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return json.loads(output.splitlines()[-1]) | {"process": seconds, "memory": megabytes}


def agree(ours, theirs):
    """To 1e-3: absolute, or relative above 1."""
    return len(ours) == len(theirs) and all(
        a == b if isinstance(a, str) else abs(a - b) <= 1e-3 * max(1, abs(b)) for a, b in zip(ours, theirs)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers_python", help="the Python of the peers' environment")
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    options, disagreeing = parser.parse_args(), []
    print("| workload | tool | compute | process | peak memory |\n|---|---|---|---|---|")
    for workload in options.workloads:
        ours = measure(sys.executable, HERE / "ours.py", workload)
        shown = f"{ours['compute']:.2f} s | {ours['process']:.1f} s | {ours['memory']:.0f} MB"
        print(f"| {workload} | tracelang | {shown} |", flush=True)
        for peer in PEERS:
            theirs = measure(options.peers_python, HERE / "peers.py", workload, peer)
            ratios = " | ".join(f"{theirs[key] / ours[key]:.1f}×" for key in ("compute", "process", "memory"))
            print(f"| | {peer} | {ratios} |", flush=True)
            if not agree(ours["values"], theirs["values"]):
                disagreeing.append(f"{workload}, {peer}: {theirs['values'][:20]} against {ours['values'][:20]}")
    if disagreeing:
        raise SystemExit("These results disagree:\n" + "\n".join(disagreeing))


if __name__ == "__main__":
    main()
