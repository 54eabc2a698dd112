# Two operations that need every row before they can give any.
model "openai-community/gpt2"
rows = 1000

stream = run(random_tokens(rows=rows, n=16, seed=0)).block_output[0]

save value=mean(norm(encode(pca(stream, 8), stream - shuffle(stream, seed=0))), over=["row", "token"]) to "values.json"
