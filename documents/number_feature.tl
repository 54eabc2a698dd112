# What does a feature respond to, and what does it do? The dictionary here is the layer's own principal directions,
# which need no download; an `sae("…")` can stand in its place.
model "openai-community/gpt2" bos=true
from features import top_activating, steer_latents

nouns   = ["key", "dog", "book", "car", "girl", "tree", "door", "song"]
prompts = table(text=["The " + noun + ending for noun in nouns for ending in ["", "s"]], plural=[0, 1] * len(nouns))

site = block_output[8] @ prompt[-1:]
r    = run(prompts.text)
dictionary = pca(r.site - mean(r.site, by=[noun for noun in nouns for _ in 0..2]), 1)
examples   = top_activating(r, site, dictionary, 0, k=8)

sweep amount in [-40, -20, 0, 20, 40]
prefers_are = logit_diff(steer_latents(r, site, dictionary, 0, amount), "are", "is")

save examples to "examples.csv" eligible_only=true context=2
save prefers_are to "steering.csv", "steering.png"
# The feature is grammatical number: its top examples all agree in it, and moving it changes the verb.
expect std(where(number(prompts.plural), examples == examples), over=["row", "token"]) == 0
expect mean(prefers_are[amount=-40]) * mean(prefers_are[amount=40]) < 0
