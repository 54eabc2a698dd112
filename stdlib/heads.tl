# Scores of how heads attend. Each is a mean attention probability, along "layer" and "head".

# The model on `rows` sequences of `n` random tokens, each followed by itself.
def repeated_tokens(n, rows=8, seed=0) {
  tokens = random_tokens(rows=rows, n=n, seed=seed)
  return run(tokens + tokens)
}

# Attention to the token `back` places earlier, from the tokens `at`.
def offset_score(r, back, at=prompt) = mean(r.attention_probs[layers, key=query - back] @ at, over=["row", "token"])

# Attention to the token just before, in any run.
def previous_token_score(r) = offset_score(r, 1)

# In `repeated_tokens(n)`: attention from the second copy to the same token in the first.
def duplicate_token_score(r, n) = offset_score(r, n, prompt[-n:])

# In `repeated_tokens(n)`: attention from the second copy to the token after that one.
def induction_score(r, n) = offset_score(r, n - 1, prompt[-n:])
