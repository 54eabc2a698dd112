# A fit starts each batch from what one plain run kept of every row.
model "openai-community/gpt2"
rows = 100

prompts = random_tokens(rows=rows, n=12, seed=0)
push    = param(768)
pushed  = run(prompts) { block_output[2] @ -1 <- it + push }

save value=fit(push, minimize=entropy(pushed), epochs=2, pairs=50, lr=0.01) to "values.safetensors"
