#!/usr/bin/env bash
# Installs Tracelang as a user would, outside the checkout, and runs a starter that imports the standard library.
# With no argument it builds a wheel. With `git` it installs the last commit from a git URL.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export NDIF_HOST=http://127.0.0.1:9
"${PYTHON:-python3}" -m venv env

if [ "${1:-}" = git ]; then
    package="git+file://$root"
else
    # From a copy of the tracked files, so that nothing stale in build/ gets in.
    mkdir source
    git -C "$root" ls-files -z | tar -C "$root" --null -T - -cf - | tar -C source -xf -
    env/bin/pip wheel --quiet --no-deps ./source
    rm -rf source
    package=$(echo tracelang-*.whl)
fi
env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$package"

env/bin/tracelang new lens
echo 'save guess_entropy=entropy(guess) to "page.html"' >> lens.tl
env/bin/tracelang fmt lens.tl
env/bin/tracelang vocab > /dev/null
env/bin/tracelang schema > /dev/null
env/bin/tracelang run lens.tl --out out
env/bin/python - <<'PYTHON'
import importlib, pkgutil, tracelang

for module in pkgutil.walk_packages(tracelang.__path__, "tracelang."):
    # The notebook magic needs IPython, which is what loads it.
    if not module.name.endswith(("__main__", ".notebook")) and ".engines." not in module.name:
        importlib.import_module(module.name)
best = tracelang.run("lens.tl", engine="nnterp")["best"].to_pandas()
assert best.query("layer == 11 and rank == 0").text.iloc[0] == " Paris", best
PYTHON
echo "The installed package works."
