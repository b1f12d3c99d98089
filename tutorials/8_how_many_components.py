# %% [markdown]
# # How many components?
#
# The log-likelihood $\ell$ always rises with $K$, so the Bayesian information criterion (BIC) penalises each of the
# $p$ parameters. The integrated completed likelihood (ICL) also penalises overlap, through the responsibilities $r$ of
# [tutorial 2](2_em_from_scratch.py):
#
# $$\text{BIC} = p \log N - 2\ell, \qquad \text{ICL} = \text{BIC} - 2\sum_\text{rows} \log \max_k r_k.$$
#
# BIC selects the best density, and ICL the best partition. In the table, a *tied* variance is shared by all
# components, and a *rough* fit was stopped early. Each figure shows BIC against $K$ on the left, and the selected
# mixture on the right. For four spherical clusters, BIC selects $K = 4$.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import pyroem


def plot_selection(selection, rows, title):
    figure, (criterion_ax, mixture_ax) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    selection.plot(criterion_ax)
    pyroem.plot.mixture(selection.best, rows, mixture_ax)
    figure.suptitle(title)
    return figure


torch.manual_seed(0)
means = torch.tensor([[0.0, 0.0], [6.0, 0.0], [0.0, 7.0], [7.0, 6.0]])
x = pyroem.SphericalMixture([0.4, 0.3, 0.2, 0.1], means, [1.5, 0.5, 1.0, 0.3]).sample((1500,))

selection = pyroem.select(x, range(1, 9), tied_variance="both")
print(selection)

Path("figures").mkdir(exist_ok=True)
plot_selection(selection, x, "Spherical clusters").savefig("figures/8_how_many_components.png")

# %% [markdown]
# ## The limits of a spherical model
#
# A component has one variance for all directions. With one column multiplied by 4, the clusters are elongated, and the
# figure shows several components on each. So give the columns a common scale first: that of the noise within a cluster
# if you know it, and otherwise their standard deviations.

# %%
stretched_rows = x * torch.tensor([4.0, 1.0])
selection = pyroem.select(stretched_rows, range(1, 31))
plot_selection(selection, stretched_rows, "One column in other units").savefig(
    "figures/8_how_many_components_stretched.png"
)

standardized_fit = pyroem.select(stretched_rows / stretched_rows.std(0), range(1, 31)).best
print(f"Stretched: K={selection.best.model.components}. Standardised: K={standardized_fit.model.components}.")

# %% [markdown]
# No scaling helps clusters that are elongated in different directions, like the two below. The mixture is still a good
# density, but its components are not the clusters, and $K$ grows with $N$. For those, use full covariances.

# %%
noise = torch.randn(2, 750, 2) * torch.tensor([3.0, 0.5])
anisotropic_rows = torch.cat([noise[0], noise[1].flip(-1) + torch.tensor([12.0, 0.0])])
selection = pyroem.select(anisotropic_rows, range(1, 31))
plot_selection(selection, anisotropic_rows, "Two elongated clusters").savefig(
    "figures/8_how_many_components_elongated.png"
)
