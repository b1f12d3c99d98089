# %% [markdown]
# # How does spectral projection help in high dimensions?
#
# In $D$ dimensions a row lies about $\sigma\sqrt D$ from its mean, so two rows of one cluster are hardly closer
# than two rows of different ones. But $K$ means span only $K$ directions, and those are the directions in which
# the data vary most:
#
# $$\operatorname{Cov}(x) = \operatorname{Cov}(\mu) + \bar\sigma^2 I.$$
#
# **Spectral projection** projects the rows on their top $K$ singular vectors, as PCA does. It preserves the distances
# between the means, and removes nearly all the noise. Error bars below are ±2 standard errors.

# %%
from pathlib import Path

import torch

import pyroem
from pyroem import analysis

Path("figures").mkdir(exist_ok=True)
setting = analysis.Setting(components=2, rows=2000, separation=3, guess_error=3, trials=20)

# %% [markdown]
# The subspace is estimated from the rows, so it contains the means only approximately. The figure shows the fraction
# of the distance between two means that projection preserves. It is near 1 while there are many more rows than
# dimensions.

# %%
results = analysis.vary(analysis.subspace, setting, "dims", [4, 16, 64, 256, 512])
ax = pyroem.plot.trend(results, "separation kept", xlabel="dimensions")
ax.set(xscale="log", title="Distance between the projected means", ylabel="fraction preserved")
ax.figure.savefig("figures/6_high_dimensions_subspace.png")

# %% [markdown]
# The error of the initial means lies mostly in directions that projection removes. The figure shows the first E-step's
# responsibility for each row's true component, before and after projection. The larger the error, the more projection
# helps.

# %%
results = analysis.vary(analysis.first_step, setting, "guess_error", [0, 1, 2, 3, 4, 5])
metric_names = ["responsibility before", "responsibility after"]
ax = pyroem.plot.trend(results, metric_names, xlabel="error of the initial means (σ)")
ax.set(title="The first E-step", ylabel="mean responsibility of the true component")
ax.figure.savefig("figures/6_high_dimensions_first_step.png")

# %% [markdown]
# `start="spectral"` initialises in the subspace, and finishes in the full space. So does the default start where $D$
# is far above $K$. The figure compares it with k-means++ on ten clusters, 6σ apart. **Purity** is the fraction of rows
# that belong to the most frequent true cluster in their component. It falls with the dimensions for k-means++, and
# stays near 1 with projection.


# %%
def compute_purity(x, labels, start):
    fit = pyroem.fit(x.float(), pyroem.MixtureModel(10, tied_variance=True), start=start, seed=0)
    return torch.bincount(10 * fit.predict(x) + labels, minlength=100).view(10, 10).amax(1).sum() / len(x)


def compare_starts(setting):
    starts = ("spectral", "kmeans++")
    return analysis.Findings(
        {start: compute_purity(x, labels, start) for start in starts} for x, labels, _ in setting.samples()
    )


ten_cluster_setting = analysis.Setting(components=10, rows=3000, separation=6, trials=10)
purity_results = analysis.vary(compare_starts, ten_cluster_setting, "dims", [10, 30, 100, 300, 1000])
print(purity_results[1000])
ax = pyroem.plot.trend(purity_results, ["spectral", "kmeans++"], xlabel="dimensions")
ax.set(xscale="log", title="Ten clusters, by initialisation", ylabel="purity")
ax.figure.savefig("figures/6_high_dimensions.png")
