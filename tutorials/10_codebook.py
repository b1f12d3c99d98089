# %% [markdown]
# # How do I build a codebook?
#
# A codebook, or vector quantiser, replaces each vector by the index of its nearest mean. It needs hundreds or
# thousands of components. Here the vectors are the 4 × 4 patches of a photograph.

# %%
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib import cbook

import pyroem

torch.manual_seed(0)
image = torch.tensor(plt.imread(cbook.get_sample_data("grace_hopper.jpg"))) / 255


def extract_patches(image, stride):
    """Shape (patches down, patches across, 48)."""
    return image.unfold(0, 4, stride).unfold(1, 4, stride).flatten(2)


x = extract_patches(image, stride=3).flatten(0, 1)
train_rows, test_rows = x[torch.randperm(len(x))].tensor_split([30_000])

# %% [markdown]
# ## Squared error or likelihood
#
# `fit_kmeans` minimises the **squared error**, which is what compression needs. It gives each row wholly to its nearest
# mean. Its default searches and converges, and `start="tree"` with no further steps is quicker.
#
# `fit` maximises the **likelihood**. Uniform patches then get small variances, and textured ones get large variances.
# That is the better density, for scoring anomalies or for sampling, and the worse codebook.

# %%
methods = {
    "tree": lambda: pyroem.fit_kmeans(train_rows, 512, start="tree", max_iter=0, tol=0),
    "k-means": lambda: pyroem.fit_kmeans(train_rows, 512),
    "likelihood": lambda: pyroem.fit(train_rows, 512),
}
fits = {}
for name, run_fit in methods.items():
    start_time = time.perf_counter()  # the very first fit also compiles its kernels
    fits[name] = fit = run_fit()
    seconds = time.perf_counter() - start_time
    squared_error = torch.cdist(test_rows, fit.mixture.means).amin(1).square().mean()
    mean_log_prob = fit.log_prob(test_rows).mean()
    print(f"{name:>10}: {seconds:5.1f} s, squared error {squared_error:.4f}, {mean_log_prob:6.1f} nats per patch")

# %% [markdown]
# ## Encoding and decoding
#
# A k-means fit has equal weights and one variance, so the likeliest component is the nearest. `predict` gives it, and
# `predict_top_k` gives the k most probable.

# %%
codebook = fits["k-means"].mixture
means, codes = codebook.means, codebook.predict(extract_patches(image, stride=4))
log_responsibilities, nearest_codes = codebook.predict_top_k(test_rows[0], 3)
print(nearest_codes, log_responsibilities)

# %% [markdown]
# The left panel is the photograph. The middle panel shows the 512 means, from dark to light. On the right, each patch
# is replaced by its nearest mean.

# %%
decoded_image = means[codes].unflatten(-1, (3, 4, 4)).permute(0, 3, 1, 4, 2).reshape(image.shape)
codebook_image = means[means.mean(1).argsort()].view(32, 16, 3, 4, 4).permute(0, 3, 1, 4, 2).reshape(128, 64, 3)

figure, axes = plt.subplots(1, 3, figsize=(11, 5), width_ratios=(5, 3, 5), layout="constrained")
titles = "384 bits per patch", "The 512 means", "9 bits per patch"
for ax, panel_image, title in zip(axes, (image, codebook_image, decoded_image), titles, strict=True):
    ax.imshow(panel_image.clamp(0, 1))
    ax.set(title=title, xticks=[], yticks=[])

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/10_codebook.png")
