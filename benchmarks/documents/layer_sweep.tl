# Mean ablation of three MLPs: a base run, a reduction over rows, and a sweep.
model "openai-community/gpt2"
rows = 100
sweep layer in [6, 8, 10]

clean   = run(random_tokens(rows=rows, n=12, seed=0))
ablated = run(clean) { mlp_output[layer] <- mean(clean.mlp_output[layer], over=["row", "token"]) }

save value=mean(kl(clean, ablated)) to "values.json"
