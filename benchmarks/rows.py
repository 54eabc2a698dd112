"""The benchmark's own tables. Tokens are random, and each row starts with a different one."""

import random


def token_rows(count, shortest, longest):
    generator = random.Random(0)

    def token():
        return 1000 + int(generator.random() * 30000)

    lengths = (shortest + int(generator.random() * (longest - shortest + 1)) for _ in range(count))
    return [
        {"tokens": [1000 + row, *(token() for _ in range(length - 1))], "answer": token(), "wrong": token()}
        for row, length in enumerate(lengths)
    ]


TABLES = {"mixed": token_rows(200, 4, 12), "even": token_rows(64, 32, 32)}
