"""Measures Tracelang alone: how time and memory grow with rows and points, and how soon each verb answers."""

import sys
from pathlib import Path

from processes import measure

HERE = Path(__file__).parent
DOCUMENTS = HERE.parent / "documents"
SIZES = [
    ("layer_sweep", "rows", 100, 1000),
    ("neuron_sweep", "neurons", 10, 100),
    ("harvest", "rows", 1000, 10000),
    ("across_rows", "rows", 1000, 10000),
    ("top_examples", "rows", 1000, 10000),
    ("long_fit", "rows", 100, 1000),
]


def growth():
    print("| document | size | compute | process | peak memory |\n|---|---|---|---|---|")
    for name, binding, *sizes in SIZES:
        for size in sizes:
            found = measure(sys.executable, HERE / "ours.py", name, "--set", f"{binding}={size}")
            shown = f"{found['compute']:.1f} s | {found['process']:.1f} s | {found['memory']:.0f} MB"
            print(f"| {name} | {size:,} {binding} | {shown} |", flush=True)


def seconds(*arguments, repeats=3):
    return min(measure(sys.executable, "-m", "tracelang", *arguments)["process"] for _ in range(repeats))


def start_up():
    print("\n| command | seconds |\n|---|---|")
    for verb in ("--help", "vocab", "schema"):
        print(f"| `{verb}` | {seconds(verb):.2f} |", flush=True)
    for verb in ("validate", "explain"):
        times = {path.name: seconds(verb, path) for path in sorted(DOCUMENTS.glob("*.*"))}
        ordered, slowest = sorted(times.values()), max(times, key=times.get)
        shown = f"{ordered[len(ordered) // 2]:.2f} for the median example, {times[slowest]:.2f} for `{slowest}`"
        print(f"| `{verb}` | {shown} |", flush=True)


def large_sweeps():
    print("\n| 100,008 points in | compiled | `explain` has answered |\n|---|---|---|")
    for suffix, flags in (("tl", ["--set", "neurons=2778", "--set", "at=[-1, -2, -3]"]), ("json", [])):
        arguments = [HERE / f"documents/neuron_sweep.{suffix}", *flags, "--data-root", DOCUMENTS / "data"]
        runs = [measure(sys.executable, HERE / "compiling.py", *arguments) for _ in range(3)]
        times = [[run[key] for run in runs] for key in ("compiled", "process")]
        print(f"| `.{suffix}` |", *(f"{min(each):.0f} to {max(each):.0f} s |" for each in times), flush=True)


if __name__ == "__main__":
    growth()
    start_up()
    large_sweeps()
