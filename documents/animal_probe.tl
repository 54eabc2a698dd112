# Where can a line tell animals from foods? Probe the token after the word, and test on words that were held out.
model "openai-community/gpt2" bos=true
from probes import probe_by_layer

animals = ["dog", "cat", "horse", "lion", "wolf", "bear", "eagle", "snake", "tiger", "mouse", "shark", "monkey"]
foods   = ["bread", "rice", "cheese", "soup", "pizza", "cake", "pasta", "butter", "salad", "candy", "sauce", "cereal"]
frames  = ["I saw the ", "She talked about the ", "There is a picture of the "]

def sentences(words) = table(
  prompt=[frame + word + " and" for word in words for frame in frames],
  kind=["animal" if word in animals else "food" for word in words for _ in frames],
)

train = sentences(animals[:8] + foods[:8])
test  = sentences(animals[8:] + foods[8:])
def accuracy(control, seed) = probe_by_layer(
  run(train.prompt), train.kind, run(test.prompt), test.kind, control=control, seed=seed,
)

probe   = accuracy(false, 0)
control = mean(stack([accuracy(true, seed) for seed in 0..6], "seed"), over="seed")

save probe, control to "probe.csv", "probe.png"
# The probe is right on new words, and those fitted to shuffled labels are not.
expect mean(probe, over=["row", "layer"]) > 0.9 and mean(control, over=["row", "layer"]) < 0.7
