# Add a difference of means while the model writes, at every layer and five strengths.
model "openai-community/gpt2"
moods = table(
  glad=["I love this, it is wonderful", "What a happy, lovely day"],
  glum=["I hate this, it is terrible", "What a sad, awful day"],
)

sweep layer in layers
sweep strength in [-1, -0.5, 0.25, 0.5, 1]

site      = block_output[layer]
direction = mean(run(moods.glad).site @ -1 - run(moods.glum).site @ -1)

steered = run(["I went to the park and", "The thing about my job is"], generate=32) {
  site <- renormalize(it + strength * direction, it)
}

save reply=steered.text to "replies.csv"
