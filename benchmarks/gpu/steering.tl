# Add a difference of means while the model writes, at twelve layers and five strengths.
model "model" dtype="bf16"
rows = data("8_pairs")

sweep layer in [at * len(layers) // 12 for at in range(12)]
sweep strength in [-2, -1, 0.5, 1, 2]

site      = block_output[layer]
direction = mean(run(ids(rows.clean)).site @ -1 - run(ids(rows.corrupt)).site @ -1)
steered   = run(ids(rows.corrupt), generate=32) { site <- renormalize(it + strength * direction, it) }

save value=steered.tokens to "values.json"
