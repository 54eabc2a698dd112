# Scores of how heads attend. Each is a mean attention probability, along "layer" and "head".

# The model on `rows` sequences of `n` random tokens, each repeated once.
def repeated_tokens(n, rows=8, seed=0) {
  tokens = random_tokens(rows=rows, n=n, seed=seed)
  return run(tokens + tokens)
}

# Attention from each token in `at` to the token `back` positions before it.
def offset_score(r, back, at=prompt) = mean(r.attention_probs[layers, key=query - back] @ at, over=["row", "token"])

# Attention to the previous token, in any run.
def previous_token_score(r) = offset_score(r, 1)

# For a run of `repeated_tokens(n)`: attention from a token in the second copy to the same token in the first.
def duplicate_token_score(r, n) = offset_score(r, n, prompt[-n:])

# For a run of `repeated_tokens(n)`: attention from a token in the second copy to its successor in the first.
def induction_score(r, n) = offset_score(r, n - 1, prompt[-n:])
