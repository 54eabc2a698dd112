"""Runs each workload in each tool, one process at a time; checks that they agree; and prints the ratios."""

import argparse
import sys
from pathlib import Path

from processes import measure

HERE = Path(__file__).parent
WORKLOADS = [
    "ioi_heads",
    "ioi_residual",
    "last_token_heads",
    "mixed_rows",
    "das",
    "steering",
    "steering_sweep",
    "plain_forward",
]
PEERS = ["transformer_lens", "nnsight", "plain_loop", "tuned_loop"]


def agree(ours, theirs):
    """To 1e-3: absolute, or relative above 1."""
    return len(ours) == len(theirs) and all(
        a == b if isinstance(a, str) else abs(a - b) <= 1e-3 * max(1, abs(b)) for a, b in zip(ours, theirs)
    )


def print_gains(pairs):
    """Splits each gain over the tuned loop into two factors: less arithmetic in products, and a faster rate."""
    print("\n| workload | our products | against the tuned loop | less work | faster rate |\n|---|---|---|---|---|")
    for workload, (ours, tuned) in pairs.items():
        if ours["flops"]:  # only products on a CPU are counted
            gain, work = tuned["compute"] / ours["compute"], tuned["flops"] / ours["flops"]
            print(f"| {workload} | {ours['flops'] / 1e9:.0f} GFLOP | {gain:.1f}× | {work:.1f}× | {gain / work:.1f}× |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers_python", help="the Python of the peers' environment")
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    options, disagreeing, with_tuned = parser.parse_args(), [], {}
    print(
        "| workload | tool | compute | process | peak memory | in products | GEMM rate |\n|---|---|---|---|---|---|---|"
    )
    peak = measure(sys.executable, HERE / "gemm_rate.py")["flops"]
    for workload in options.workloads:
        ours = measure(sys.executable, HERE / "ours.py", workload)
        shown = f"{ours['compute']:.2f} s | {ours['process']:.1f} s | {ours['memory']:.0f} MB"
        for seconds in (ours["products"], ours["flops"] / peak):
            shown += f" | {seconds / ours['compute']:.0%}" if seconds else " |"
        print(f"| {workload} | tracelang | {shown} |", flush=True)
        for peer in PEERS:
            theirs = measure(options.peers_python, HERE / "peers.py", workload, peer)
            ratios = " | ".join(f"{theirs[key] / ours[key]:.1f}×" for key in ("compute", "process", "memory"))
            print(f"| | {peer} | {ratios} | | |", flush=True)
            if peer == "tuned_loop":
                with_tuned[workload] = ours, theirs
            if not agree(ours["values"], theirs["values"]):
                disagreeing.append(f"{workload}, {peer}: {theirs['values'][:20]} against {ours['values'][:20]}")
    print_gains(with_tuned)
    print(f"\nThe best matrix product here ran at {peak / 1e9:.0f} GFLOP/s.")
    if disagreeing:
        raise SystemExit("These results disagree:\n" + "\n".join(disagreeing))


if __name__ == "__main__":
    main()
