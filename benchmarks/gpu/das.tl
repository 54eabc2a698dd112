# Train eight directions at the token where the prompts differ, halfway through the model.
model "model" dtype="bf16"
rows = data("256_pairs")

space   = subspace(8)
site    = block_output[len(layers) // 2] @ 10 via space
patched = run(ids(rows.corrupt)) { site <- run(ids(rows.clean)).site }
learned = fit(space, minimize=cross_entropy(patched, ids(rows.answer)), epochs=4, pairs=64, lr=0.02)

save value=history(learned) to "values.json"
