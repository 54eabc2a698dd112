# Find the induction, previous-token and duplicate-token heads, on repeated random tokens.
model "openai-community/gpt2" bos=true
from heads import repeated_tokens, induction_score, previous_token_score, duplicate_token_score

r = repeated_tokens(25)

induction = induction_score(r, 25)
previous  = previous_token_score(r)
duplicate = duplicate_token_score(r, 25)

score = stack(named(induction=induction, previous=previous, duplicate=duplicate), "kind")
save score to "scores.csv", "scores.png"
# 5.1, 5.5 and 6.9 are among the five strongest induction heads, and 4.11 is the previous-token head.
strongest = top(induction, 5, over=["layer", "head"])
expect strongest[layer=5, head=1] and strongest[layer=5, head=5] and strongest[layer=6, head=9]
expect top(previous, 1, over=["layer", "head"])[layer=4, head=11]
