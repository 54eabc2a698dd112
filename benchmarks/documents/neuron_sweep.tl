# Patching one neuron at a time: twelve points for each of `neurons`.
model "openai-community/gpt2" bos=true
ioi     = data("ioi")
neurons = 10

sweep layer in layers
sweep neuron in 0..neurons
sweep at in [-1]

site    = mlp_neuron_output[layer, unit=neuron] @ at
patched = run(ioi.corrupt) { site <- run(ioi.clean).site }

save value=mean(logit_diff(patched, ioi.answer, ioi.wrong)) to "values.json"
