# Keeping the stream of every token at three layers: 147 kB a row.
model "openai-community/gpt2"
rows = 1000

save value=run(random_tokens(rows=rows, n=16, seed=0)).block_output[[0, 1, 2]] to "values.safetensors"
