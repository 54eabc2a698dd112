"""`tracelang new`: a document to start from, with its table."""

from argparse import Namespace
from pathlib import Path

from tracelang.cli.reply import DONE, Reply
from tracelang.errors import refusal, suggest

FOLDER = Path(__file__).parents[1] / "starters"


def new(args: Namespace) -> Reply:
    about = {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(FOLDER.glob("*.tl"))
    }
    if args.name is None:
        return Reply(DONE, "\n".join(f"{name:<10}{line}" for name, line in about.items()), keys={"starters": about})
    if args.name not in about:
        raise refusal("unknown_name", f"There is no starter `{args.name}`.", suggest(args.name, about), known=[*about])
    written: list[Path] = []
    try:
        for name in (f"{args.name}.tl", f"{args.name}.csv"):
            with Path(name).open("xb") as file:
                written.append(Path(name))
                file.write((FOLDER / name).read_bytes())
    except OSError as error:
        for path in written:
            path.unlink()
        remedy = "Run this in an empty folder that you can write to. No file is ever replaced."
        raise refusal("output_failed", f"Cannot write {name}: {error.strerror}.", remedy) from error
    next_step = f"Next: tracelang run {written[0]} --out out"
    return Reply(DONE, "\n".join(map(str, written)), next_step, keys={"written": list(map(str, written))})
