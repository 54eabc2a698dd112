# Patch each attention head from the clean prompt into the corrupt one.
model "model" dtype="bf16"
rows = data("32_pairs")

sweep layer in layers
sweep head in heads

site    = attention_z[layer, head=head]
patched = run(ids(rows.corrupt)) { site <- run(ids(rows.clean)).site }

save value=mean(logit_diff(patched, ids(rows.answer), ids(rows.wrong))) to "values.json"
