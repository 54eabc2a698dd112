"""Goes past each limit through the command line, under a 2 GB memory cap, and prints how long the refusal takes.

Arguments choose the cases whose names contain them. It fails if a limit has no case, or a case no such refusal.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tracelang import limits

CAP = 2 << 30
MODEL = 'model "openai-community/gpt2"\n'
TWO_MILLION_POINTS = "sweep i in 0..2000\nsweep j in 0..1000\n"
MANY_ROWS = 'r = run(["the cat sat on the mat"] * 100000)\n'
PAIR = "clean,corrupt,answer,wrong\nthe cat sat,the dog sat,down,up\n"


class Case(NamedTuple):
    limit: limits.Limit
    document: str
    table: tuple[str, str] = ("unused.csv", "")


def doubled(first: str, step: str, then: str = "") -> str:
    return f"a0 = {first}\n" + "".join(f"a{i + 1} = {step.replace('$', f'a{i}')}\n" for i in range(30)) + then


def calling(count: int, body: str, innermost: str = "x", argument: str = "1") -> str:
    """Each function's body calls the one before it as `$`."""
    functions = "".join(f"def f{i + 1}(x) = {body.replace('$', f'f{i}')}\n" for i in range(count))
    return f"def f0(x) = {innermost}\n{functions}y = f{count}({argument})"


def every_neuron_of_a_band() -> str:
    document = json.loads((Path(__file__).parent / "documents/neuron_sweep.json").read_text())
    document["sites"]["neuron"] |= {"layers": list(range(12)), "units": {"sweep": {"range": [0, 3072]}}}
    document["steps"]["score"]["rows"] = {"base": "t", "counterfactual": "t"}
    patch = document["interventions"]["patch"]
    patch["writes"]["put"] |= {"mechanism": "add_scaled", "params": {"scale": {"sweep": {"range": [1, 15]}}}}
    return json.dumps(document)


CASES = {
    "document size": Case(limits.DOCUMENT_BYTES, "#" * 2_000_000),
    "nested calls": Case(limits.NESTING, calling(102, "$(x)")),
    "nested cell": Case(limits.CELL_NESTING, 'x = data("t")', ("t.json", f'[{{"a": {"[" * 200}{"]" * 200}}}]')),
    "long list": Case(limits.LIST_LENGTH, doubled("[1]", "$ + $")),
    "long comprehension": Case(limits.LIST_LENGTH, "x = [i for i in 0..1001 for j in 0..1000]"),
    "nested lists": Case(limits.NESTED_ITEMS, doubled("[1]", "[$, $]", "x = a30 == a29")),
    "position parts": Case(limits.PARTS, doubled("prompt[0]", "$ | $")),
    "large integer": Case(limits.INTEGER_BITS, doubled("3", "$ * $")),
    "sweep points": Case(limits.SWEEP_POINTS, "sweep i in 0..2000\nsweep j in 0..2000\nx = i + j"),
    "steps: nested loops": Case(limits.STEPS, "x = [len([i + j for j in 0..2000]) for i in 0..2000]"),
    "steps: calls that double": Case(limits.STEPS, calling(40, "$(x) + $(x)")),
    "visits": Case(limits.VISITS, "b = 0..1000000\nx = [-1 in b for i in 0..1000]"),
    "table rows": Case(limits.TABLE_ROWS, "x = random_tokens(rows=5000001, n=1, seed=0)"),
    "random tokens": Case(limits.RANDOM_TOKENS, "x = random_tokens(rows=1000000, n=1000, seed=0)"),
    "parameters": Case(limits.PARAMETERS, "x = param(1000000, 1000)"),
    "value size": Case(
        limits.VALUE_SIZE, 'x = run("the cat " * 99).logits\nsave y=max(outer(x, x), over="input") to "y.safetensors"'
    ),
    "saved lines": Case(limits.SAVED_LINES, 'save x=run(["the cat"] * 1000).logits to "x.csv"'),
    "errors: unknown names": Case(limits.ERRORS, "".join(f"x{i} = y{i}\n" for i in range(20_000))),
    "errors: wrong types": Case(limits.ERRORS, "".join(f'x{i} = 1 + "a"\n' for i in range(20_000))),
    "memory: a long table": Case(limits.MEMORY, 'x = data("t")', ("t.csv", "a\n" + "1\n" * 5_000_001)),
    "memory: lists": Case(limits.MEMORY, "x = [0..1000000 for i in 0..100000]"),
    "memory: a loop over points": Case(limits.MEMORY, TWO_MILLION_POINTS + "x = [i + j + k for k in 0..1000]"),
    "memory: rows by points": Case(limits.MEMORY, 'sweep i in 0..100000\nx = table(p=["the cat"] * 20000).p + str(i)'),
    "memory: tokens by points": Case(
        limits.MEMORY, "sweep s in 0..100000\nx = random_tokens(rows=1, n=500000, seed=s)"
    ),
    "memory: rows by positions": Case(limits.MEMORY, MANY_ROWS + "sweep p in 0..100000\nx = mean(r.logits @ p)"),
    "memory: rows by a position list": Case(limits.MEMORY, MANY_ROWS + "x = [mean(r.logits @ p) for p in 0..100000]"),
    # Under the cap, the bytes for compiling run out first, at about three million nodes.
    "graph nodes": Case(
        limits.GRAPH_NODES,
        'r = run("the cat").logits @ -1\nsweep i in 0..1000000\nx = sum([r * (i + k / 16) for k in 0..16])',
    ),
    "graph nodes: every neuron": Case(
        limits.GRAPH_NODES,
        "sweep layer in layers\nsweep unit in 0..3072\nsweep at in 0..40\n"
        "site = mlp_neuron_output[layer, unit=[unit]] @ at\n"  # a list, so that the sweep is expanded
        'x = logit_diff(run("the dog " * 30) { site <- run("the cat " * 30).site }, "a", "b")',
    ),
    "graph nodes: runs in a loop": Case(
        limits.GRAPH_NODES,
        'sweep i in 0..1000\nx = [entropy(run("the cat") { mlp_output[0] <- it * (i + k / 2000) }) for k in 0..2000]',
    ),
    "graph nodes: a JSON sweep": Case(limits.GRAPH_NODES, every_neuron_of_a_band(), ("t.csv", PAIR)),
    "graph nodes: calls that double": Case(
        limits.GRAPH_NODES,
        'sweep i in 0..100\nr = run("the cat").logits @ -1 * i\n' + calling(17, "$($(x))", "exp(x)", "r"),
    ),
}


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))


def refusals(case: Case, folder: Path) -> tuple[list[int], float, float]:
    """The limits that are named, the seconds on the clock, and those of CPU time."""
    (folder / case.table[0]).write_text(case.table[1])
    name, text = ("case.json", case.document) if case.document[0] == "{" else ("case.tl", MODEL + case.document)
    (folder / name).write_text(text)
    command = [sys.executable, "-m", "tracelang", "validate", "--json", name]
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=cap_memory, check=False)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    errors = json.loads(done.stdout)["diagnostics"] if done.stdout else []
    named = [each["fields"].get("limit") for each in errors if each["code"] == "limit_exceeded"]
    return named, seconds, sum(after[:2]) - sum(before[:2])


def main(chosen: list[str]) -> None:
    declared = {each for each in vars(limits).values() if isinstance(each, limits.Limit)}
    faults = [f"no case: {each.what}" for each in declared - {case.limit for case in CASES.values()}]
    for name, case in CASES.items():
        if chosen and not any(word in name for word in chosen):
            continue
        with tempfile.TemporaryDirectory() as folder:
            named, seconds, cpu = refusals(case, Path(folder))
        print(f"{name:<34}{seconds:5.1f} s{cpu:7.1f} s of CPU", flush=True)
        expected = CAP * 6 // 10 if case.limit in (limits.MEMORY, limits.GRAPH_NODES) else case.limit.most
        if expected not in named:
            faults.append(f"{name}: refused at {named}, and not at {expected:,}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
