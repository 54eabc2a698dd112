# A layer sweep over 200 rows of mixed length that share no prefix. Every token is written, so only layers are saved.
model "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = data("mixed")
sweep layer in range(0, 30, 3)

ablated = run(ids(rows.tokens)) { attention_output[layer] <- 0 }
save value=mean(logit_diff(ablated, ids(rows.answer), ids(rows.wrong))) to "values.json"
