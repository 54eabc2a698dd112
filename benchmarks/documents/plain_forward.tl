# One forward pass that keeps the last block's output at every token. There is nothing to share or to skip.
model "openai-community/gpt2"
save value=run(ids(data("even").tokens)).block_output[-1] to "values.safetensors"
