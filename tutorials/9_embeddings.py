# %% [markdown]
# # How do I use a mixture with a network?
#
# We train a digit classifier that adapts to each batch of images, with no labels, by running EM inside its forward
# pass. The data are scikit-learn's copy of Alpaydin and Kaynak's 8 × 8 digits.
#
# The images arrive in sets. Each set comes from a simulated scanner that has its own fixed noise pattern and its own
# dead pixels. The test sets have new images and new scanners.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import pyroem

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train_indices, test_indices = torch.randperm(len(images)).split(1200)


def draw_sets(indices, set_count, row_count=150):
    """Return images of shape (set_count, row_count, 64), and their labels."""
    chosen = indices[torch.randint(len(indices), (set_count, row_count))]
    is_live, noise = torch.rand(set_count, 1, 64) > 0.2, 0.5 * torch.randn(set_count, 1, 64)
    return images[chosen] * is_live + noise, labels[chosen]


test_images, test_labels = draw_sets(test_indices, 30)

# %% [markdown]
# ## The model
#
# An encoder embeds each image. A mixture has one component for each digit, so its responsibilities
# ([tutorial 2](2_em_from_scratch.py)) are the class probabilities.
#
# `EMLayer` holds a learnable initial mixture, and returns one mixture for each set, after three steps of EM on that
# set's embeddings. Without those steps, all sets share the initial mixture. The two models have the same parameters.


# %%
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 16))
        self.em = pyroem.nn.EMLayer(components=10, dims=16, steps=3, tied_variance=True)

    def forward(self, x, uses_em):
        z = self.encoder(x)  # (sets, rows, 16)
        mixture = self.em(z) if uses_em else self.em.initial.distribution()
        # A distribution takes values of shape (*sample, *batch, D), so the rows go first.
        return mixture.log_responsibilities(z.transpose(0, 1)).transpose(0, 1)


def train_classifier(uses_em, step_count=300):
    torch.manual_seed(1)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        x, y = draw_sets(train_indices, 8)
        optimizer.zero_grad()
        nn.functional.nll_loss(model(x, uses_em).flatten(0, 1), y.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    return model


# %% [markdown]
# ## What the layer gains
#
# A scanner moves all the embeddings of a digit together. EM moves that digit's component after them, and
# training through the layer teaches the encoder to keep the clusters easy for EM to follow. Neither model knows how a
# scanner works. One that did could also subtract each set's mean image, which removes the noise pattern.

# %%
plain_model, em_model = train_classifier(uses_em=False), train_classifier(uses_em=True)
with torch.no_grad():
    log_probabilities = {
        "Without EM": plain_model(test_images, uses_em=False),
        "EM added after training": plain_model(test_images, uses_em=True),
        "Trained through EM": em_model(test_images, uses_em=True),
    }
error_rates = {name: (scores.argmax(-1) != test_labels).float().mean(-1) for name, scores in log_probabilities.items()}
for name, rates in error_rates.items():
    print(f"{name}: {rates.mean():.1%} of the test images are misclassified")

# %% [markdown]
# The left panel shows test images from five scanners. The right panel shows each classifier's error rate on the 30
# test sets. It is lowest for the one that was trained through EM.

# %%
figure, (image_axes, error_axes) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
tiles = nn.functional.pad(test_images[:5, :8].view(5, 8, 8, 8), (1, 1, 1, 1))
image_axes.imshow(tiles.transpose(1, 2).reshape(50, 80).numpy(), cmap="gray_r", vmin=-0.5, vmax=1.5)
image_axes.set_title("Each row is from one scanner")
image_axes.set_axis_off()
for name, rates in error_rates.items():
    error_axes.plot(100 * rates.sort().values.numpy(), ".-", label=name)
error_axes.set(xlabel="Test sets, sorted by error", ylabel="Misclassified images (%)", ylim=0)
error_axes.legend()

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/9_embeddings.png")

# %% [markdown]
# ## Other ways to put a mixture in a network
#
# | To | Use |
# |---|---|
# | Train one mixture by gradients, as a density or a VAE's prior | `pyroem.nn.Mixture` |
# | Write a variant of the layer, such as one with a prior or an initial mixture for each set | `e_step` and `m_step` |
# | Differentiate the optimum of a whole fit | `pyroem.fit(z, k, differentiable=True)` |
