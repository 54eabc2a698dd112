"""Runs `tracelang explain` on its arguments, and prints how soon it had the program that `run` would execute."""

import contextlib
import io
import json
import sys
import time
from unittest import mock

from tracelang.cli.process import own_process

if __name__ == "__main__":
    start, found = time.perf_counter(), {}
    with own_process():
        from tracelang.cli.main import main
        from tracelang.driver import explain

        def timed(program, budget, planned_work=explain.planned_work):
            found["compiled"] = time.perf_counter() - start
            return planned_work(program, budget)

        with mock.patch.object(explain, "planned_work", timed), contextlib.redirect_stdout(io.StringIO()):
            status = main(["explain", *sys.argv[1:]])
    print(json.dumps(found))
    sys.exit(status)
