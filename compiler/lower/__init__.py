"""From the IR to a program."""
