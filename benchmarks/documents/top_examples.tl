# Each direction's largest activations, over every token of every row.
model "openai-community/gpt2"
rows = 1000

stream = run(random_tokens(rows=rows, n=16, seed=0)).block_output[0]

save value=where(stream, top(stream, 5, over=["row", "token"])) to "values.safetensors"
