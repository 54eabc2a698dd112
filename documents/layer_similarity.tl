# Which layers represent their tokens alike? The first token is left out, since its stream is far larger than the rest.
model "distilbert/distilgpt2"
from similarity import linear_cka

sweep layer in layers
sweep other in layers

r   = run(random_tokens(rows=64, n=16, seed=0))
cka = linear_cka(r.block_output[layer] @ prompt[1:], r.block_output[other] @ prompt[1:])

save cka to "cka.csv", "cka.png"
# The first layer is more like the next than like the last.
expect cka[layer=0, other=1] > cka[layer=0, other=5]
