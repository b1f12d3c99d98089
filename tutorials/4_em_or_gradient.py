# %% [markdown]
# # EM or gradient ascent?
#
# The M-step of [tutorial 2](2_em_from_scratch.py) moves each mean to the weighted average of its rows. The gradient of
# the log-likelihood $\ell$ points the same way, and comes from the same sums:
#
# $$\mu_k' - \mu_k = \frac{\sum_n r_{nk} (x_n - \mu_k)}{\sum_n r_{nk}}
#   = \frac{\sigma_k^2}{\sum_n r_{nk}} \, \nabla_{\mu_k} \ell.$$
#
# So EM is gradient ascent with a step size for each component, and a pass over the data costs both the same. That step
# size is optimal if the responsibilities do not change. They hardly do where clusters are separated, and EM converges
# in a few steps. Where clusters overlap, its steps are far too short.
#
# ## Separated and overlapping clusters
#
# Each panel shows how far the objective is below the best value, against the passes, so a curve further left is
# faster. Plain EM is fastest on separated clusters (left), where accelerated EM takes the same steps. It is slowest on
# overlapping ones (right). L-BFGS, a quasi-Newton method, is the default of `GradientMAP`.

# %%
import functools
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import pyroem

torch.manual_seed(0)
unit_means = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]], dtype=torch.float64)
separated_rows, overlapping_rows = (
    pyroem.SphericalMixture([0.5, 0.3, 0.2], separation * unit_means, 1.0).sample((20_000,)) for separation in (6, 2)
)
Path("figures").mkdir(exist_ok=True)


def plot_comparison(ax, title, x, optimizers):
    comparison = pyroem.compare(x, 3, optimizers, start="random", seed=1)
    print(f"{title}\n{comparison}\n")
    pyroem.plot.curves(comparison, ax, against="passes", gap=True)
    ax.set(title=title, ylabel="nats per row below the best")
    ax.set_xscale("log", nonpositive="mask")
    return comparison


default_optimizers = {
    "plain EM": pyroem.EM(accelerate=False),
    "accelerated EM": pyroem.EM(),
    "L-BFGS": pyroem.GradientMAP(),
}
figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
plot_comparison(axes[0], "Means 6σ apart", separated_rows, default_optimizers)
plot_comparison(axes[1], "Means 2σ apart", overlapping_rows, default_optimizers)
figure.savefig("figures/4_em_or_gradient.png")

# %% [markdown]
# ## Parameter scaling
#
# `GradientMAP` scales the parameters as EM does, so that near an optimum a step of `SGD(lr=1)` is nearly EM's, in any
# units. A model written by hand has raw logits, means and log-variances, which `scaled=False` gives. In units of σ
# (left), the raw parameters take more passes. With the same rows multiplied by 100 (right), they hardly improve.


# %%
def make_gradient_map(optimizer_class, lr, **options):
    return pyroem.GradientMAP(functools.partial(optimizer_class, lr=lr), max_iter=300, tol=0, **options)


SGD, Adam, raw_options = torch.optim.SGD, torch.optim.Adam, {"scaled": False, "guard": False}
optimizers = {
    "plain EM": pyroem.EM(300, 0, accelerate=False),
    "scaled SGD": make_gradient_map(SGD, 1),
    "raw SGD": make_gradient_map(SGD, 1, **raw_options),
    "raw Adam": make_gradient_map(Adam, 0.05, **raw_options),
}
figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
plot_comparison(axes[0], "In units of σ", separated_rows, optimizers)
plot_comparison(axes[1], "In units of σ/100", 100 * separated_rows, optimizers)
figure.savefig("figures/4_em_or_gradient_scaling.png")

# %% [markdown]
# ## The guard
#
# An EM step never lowers the objective, but an Adam step can. The **guard**, which is on by default, is a backtracking
# line search: it halves each step until the objective rises. In the figure, Adam oscillates without it. With it, the
# curve is monotonic, and takes more passes.

# %%
optimizers = {"guarded Adam": make_gradient_map(Adam, 0.1), "Adam": make_gradient_map(Adam, 0.1, guard=False)}
figure, ax = plt.subplots(figsize=(5.5, 3.8), layout="constrained")
for name, run in plot_comparison(ax, "Adam at a rate of 0.1", separated_rows, optimizers).items():
    print(f"{name}: {(run.fit.history.diff() < -0.01).sum()} steps lowered the objective")
figure.savefig("figures/4_em_or_gradient_guard.png")

# %% [markdown]
# ## Minibatches
#
# SVI on minibatches, and online EM, make many updates in one pass. The figure shows that they lead accelerated EM in
# the first passes, but stop short of the optimum, because their updates are noisy.

# %%
optimizers = {
    "accelerated EM": pyroem.EM(),
    "SVI": pyroem.MinibatchSVI(max_iter=5),
    "online EM": pyroem.OnlineEM(warm_up=1000),
}
figure, ax = plt.subplots(figsize=(5.5, 3.8), layout="constrained")
plot_comparison(ax, "Minibatches, 2σ apart", overlapping_rows, optimizers)
figure.savefig("figures/4_em_or_gradient_minibatches.png")

# %% [markdown]
# ## Many starts
#
# With more components there are many local optima, and one start may favour either optimiser by chance. `restarts` runs
# both from the same starts. Each point below is one run: its passes, and its distance below the best
# optimum. Both optimisers reach that optimum from half of the starts.

# %%
grid_means = torch.cartesian_prod(torch.arange(3.0), torch.arange(2.0)).double()
grid_rows = pyroem.SphericalMixture(torch.ones(6) / 6, 6 * grid_means, 1.0).sample((2000,))
comparison = pyroem.compare(grid_rows, 6, start="random", restarts=10, seed=0)
print(comparison)
comparison.plot().figure.savefig("figures/4_em_or_gradient_restarts.png")

# %% [markdown]
# ## Which to pick
#
# - **Accelerated EM**, the default. It has no learning rate, and does not depend on the data's units.
# - **Plain EM** to study EM itself, or to match another library step for step.
# - **L-BFGS** needs about as many passes as accelerated EM. Each costs more, because it runs through Pyro and autograd.
# - **Adam** when the mixture is one part of a network that Adam already trains: see `pyroem.nn`.
# - **Online EM** when the rows can be read only once.
