"""Times each workload in each tool on the best device, checks that they agree, and prints the ratios."""

import argparse
import math
import subprocess
import sys

from processes import measure

WORKLOADS = ["head_sweep", "residual_sweep", "attribution", "das", "steering"]
PEERS = {"tuned_loop": "torch", "nnsight": "nnsight", "transformer_lens": "transformer_lens"}  # and what each imports
CHECKED, TIMED = ["small_gpt2", "small_llama"], ["gpt2", "llama_8b"]
_NEW_TOKENS = 32
# In fp32. One near tie between two tokens changes the rest of a reply, so a few replies may differ.
_MOST_DIFFERENCE, _MOST_REPLIES = 1e-3, 0.01


def difference(workload, ours, theirs):
    """The share of the replies that differ; or the distance between the values, relative to their spread."""
    if len(ours) != len(theirs):
        return math.inf
    if workload == "steering":
        starts = range(0, len(ours), _NEW_TOKENS)
        return sum(ours[at : at + _NEW_TOKENS] != theirs[at : at + _NEW_TOKENS] for at in starts) / len(starts)
    return math.dist(ours, theirs) / math.dist(theirs, [sum(theirs) / len(theirs)] * len(theirs))


def python_with(library, candidates):
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec('{library}'))"
    return next((each for each in candidates if not subprocess.run([each, "-c", probe]).returncode), None)


def print_table(ours, peers, shapes, rate):
    print("| model | workload | tool | time | first run | compiling | peak memory | product rate | difference |")
    print("|---" * 9 + "|")
    for shape in shapes:
        for workload, own in ours[shape].items():
            times = " | ".join(f"{own[key]:.3f} s" for key in ("seconds", "first", "compiling"))
            share = own["flops"] / own["seconds"] / rate
            print(f"| {shape} | {workload} | tracelang | {times} | {own['memory'] / 1e9:.1f} GB | {share:.0%} | |")
            for peer, found in peers.items():
                theirs = found[shape][workload]
                ratios = " | ".join(f"{theirs[key] / own[key]:.1f}×" for key in ("seconds", "first"))
                apart = difference(workload, own["values"], theirs["values"])
                print(f"| | | {peer} | {ratios} | | {theirs['memory'] / 1e9:.1f} GB | | {apart:.2g} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", help="another Python, for the peers that this one lacks")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--models", nargs="*", choices=TIMED, help="those to time; without a GPU, none by default")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    options = parser.parse_args()
    card = measure(sys.executable, "-m", "gpu.product_rate")
    timed = options.models if options.models is not None else [] if card["device"].startswith("cpu") else TIMED
    arguments, peers = (",".join(CHECKED + timed), ",".join(options.workloads)), {}
    ours = measure(sys.executable, "-m", "gpu.ours", *arguments)["shapes"]
    for peer in options.peers:
        if python := python_with(PEERS[peer], filter(None, (sys.executable, options.peers_python))):
            peers[peer] = measure(python, "-m", "gpu.peers", peer, *arguments)["shapes"]
        else:
            print(f"{peer} is not installed, and is left out.\n")
    print_table(ours, peers, timed or CHECKED, card["flops"])
    print(f"\nOn {card['device']}, the best product in bf16 ran at {card['flops'] / 1e12:.3g} TFLOP/s.")
    differences = {
        (peer, shape, workload): difference(workload, own["values"], found[shape][workload]["values"])
        for peer, found in peers.items()
        for shape in CHECKED
        for workload, own in ours[shape].items()
    }
    wrong = {
        key: each
        for key, each in differences.items()
        if not each <= (_MOST_REPLIES if key[2] == "steering" else _MOST_DIFFERENCE)
    }
    if wrong:
        raise SystemExit(f"These results disagree in fp32: {wrong}")
    print(f"All {len(differences)} comparisons in fp32 agree.")


if __name__ == "__main__":
    main()
