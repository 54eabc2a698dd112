# Steering: add a difference of means while a chat model writes.
model "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = data("steering")

site      = block_output[14]
direction = mean(run(rows.glad).site @ -1 - run(rows.glum).site @ -1)

sweep strength in [-0.5, 0, 0.5]

steered = run(chat(rows.question), generate=20) { site <- renormalize(it + strength * direction, it) }

save reply=steered.text to "replies.csv"
save direction to "direction.safetensors"
