# Patch the residual stream at each layer and token.
model "model" dtype="bf16"
rows = data("32_pairs")

sweep layer in layers
sweep pos in range(15)

site    = block_input[layer] @ pos
patched = run(ids(rows.corrupt)) { site <- run(ids(rows.clean)).site }

save value=mean(logit_diff(patched, ids(rows.answer), ids(rows.wrong))) to "values.json"
