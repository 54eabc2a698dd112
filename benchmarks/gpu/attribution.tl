# Estimate every head's effect from one backward pass.
model "model" dtype="bf16"
rows = data("256_pairs")

sweep layer in layers

z       = attention_z[layer]
clean   = run(ids(rows.clean))
corrupt = run(ids(rows.corrupt))
metric  = logit_diff(corrupt, ids(rows.answer), ids(rows.wrong))

save value=mean(sum(grad(metric, corrupt.z) * (clean.z - corrupt.z), over=["token", "feature"])) to "values.json"
