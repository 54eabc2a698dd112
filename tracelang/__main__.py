from tracelang.cli.process import run

run()
