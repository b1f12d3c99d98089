# %% [markdown]
# # How do I fit a mixture?
#
# A Gaussian mixture models the data as $K$ clusters. Each **component** $k$ is a Gaussian with a weight $w_k$, a mean
# $\mu_k$ and a variance $\sigma_k^2$. It is **spherical**: the variance is the same in every direction.
#
# $$p(x) = \sum_k w_k \, \mathcal N(x \mid \mu_k, \sigma_k^2 I).$$
#
# A fit maximises the **log-likelihood**, the sum of $\log p(x)$ over the rows of the data. Its unit is the **nat**,
# since the logarithm is natural. Here the rows are the 307,200 RGB pixels of a photograph, and $K$ is 16.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib import cbook

import pyroem

original_image = plt.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
pixels = original_image.reshape(-1, 3)

# %% [markdown]
# `pyroem.fit(pixels, 16)` makes one fit. `compare` makes two, from the same **start**, or initial parameters. One uses
# expectation maximisation (EM), which [tutorial 2](2_em_from_scratch.py) explains. The other uses `GradientMAP`, which
# is gradient ascent by autograd.
#
# In the output, the objective is the log-likelihood. A **step** updates the parameters, and a **pass** reads every row
# once. A **collapsed** component has a variance near zero. The first run also compiles a kernel, which is then cached.

# %%
comparison = pyroem.compare(pixels, 16, seed=0)
print(comparison, end="\n\n")

fit = comparison["EM"].fit
print(fit)

# %% [markdown]
# The left panel shows the log-likelihood against the passes. It never decreases, and both optimisers reach the same
# value. The middle panel is the photograph. On the right, each pixel is replaced by the mean of its most probable
# component, whose index `predict` returns.

# %%
quantized_image = fit.mixture.means[fit.predict(pixels)].round().byte().view(original_image.shape).numpy()

figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), width_ratios=[1.6, 1, 1], layout="constrained")
comparison.plot(axes[0]).set(xscale="log", title="Two optimisers, one start")
for ax, image, title in zip(axes[1:], (original_image, quantized_image), ("Photograph", "16 colours"), strict=True):
    ax.imshow(image)
    ax.set_title(title)
    ax.set_axis_off()

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/1_quick_start.png")
print("\nSaved figures/1_quick_start.png")
