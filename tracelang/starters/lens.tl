# The logit lens: at which layer does the answer appear?
model "openai-community/gpt2" bos=true
from lens import logit_lens
rows = data("lens")

sweep layer in layers

guess = logit_lens(run(rows.prompt), layer)

save probability=token_prob(guess, rows.answer) to "lens.csv", "lens.png"
save best=top_tokens(guess, 3) to "guesses.csv"
