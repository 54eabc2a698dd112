# Is sentiment a direction? Add a difference of means to neutral prompts, and see which word comes next.
model "openai-community/gpt2" bos=true
from steering import difference_of_means, steer

site      = block_output[6] @ -1
glad      = run(["I loved every minute, it was", "What a happy day, it was", "She smiled, because it was"])
glum      = run(["I hated every minute, it was", "What a sad day, it was", "She cried, because it was"])
direction = difference_of_means(glad, glum, site)

sweep strength in [-2, -1, 0, 1, 2]

neutral    = run(["The film was", "I thought the food was", "Overall, the trip was", "The new teacher is"])
preference = logit_diff(steer(neutral, site, direction, strength), "great", "terrible")

save preference to "preference.csv", "preference.png"
# On every prompt, the direction moves the choice between the two words, both ways.
expect preference[strength=-2] < preference[strength=0] < preference[strength=2]
