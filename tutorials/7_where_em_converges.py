# %% [markdown]
# # From which starts does EM find the true means?
#
# Take an equal mixture of two unit Gaussians on a line, $\Delta$ apart. Their overlap, $\Phi(-\Delta/2)$, is the
# share of rows on the wrong side of the midpoint. Chandrasekaran and Kingravi (2007) mapped EM's success over a
# grid of both starting means, and conjectured that random starts work only below 7% overlap.
#
# We redraw their eight panels, one for each overlap, from 101 × 101 starts on 1,000 rows. Each pixel is one start,
# coloured by its outcome after 50 steps of plain EM. Crosses mark the true means.

# %%
from pathlib import Path

import matplotlib.pyplot as plt

import pyroem
from pyroem import analysis


def plot_convergence_maps(max_iter):
    figure, axes = plt.subplots(2, 4, figsize=(12.5, 6), layout="constrained")
    for ax, overlap in zip(axes.flat, (0.02, 0.07, 0.075, 0.08, 0.09, 0.10, 0.11, 0.15), strict=True):
        true_mixture = analysis.Setting(dims=1, separation=analysis.separation_for(overlap)).truth()
        convergence_map = analysis.convergence_map(
            true_mixture, optimizer=pyroem.EM(max_iter, tol=1e-6, accelerate=False)
        )
        pyroem.plot.convergence_map(convergence_map, ax, legend=ax is axes[0, -1])
        ax.set_title(f"{overlap:.1%} overlap: {convergence_map.shares()['found']:.0%} found")
    figure.suptitle(f"At most {max_iter} steps of plain EM")
    return figure


Path("figures").mkdir(exist_ok=True)
plot_convergence_maps(50).savefig("figures/7_where_em_converges.png")

# %% [markdown]
# The success rate does fall from about 7% overlap. But nearly all the failures have only reached the step limit. The
# next figure allows 500 steps, and most of them then succeed. On the diagonal, the means start equal and stay equal by
# symmetry. Next to it, they separate so slowly that EM meets its tolerance.

# %%
plot_convergence_maps(500).savefig("figures/7_where_em_converges_500.png")

# %% [markdown]
# Overlap determines the rate of convergence. Each step multiplies EM's error by the fraction of missing information:
# that which is lost by not knowing the assignments. It approaches 1 as the components merge.
#
# The last figure shows the steps from each start at 15% overlap. Plain EM (left) needs the most. Acceleration (middle)
# removes most of them, and so does fixing the weights and variances at their true values (right).

# %%
true_mixture = analysis.Setting(dims=1, separation=analysis.separation_for(0.15)).truth()
maps = {
    "plain EM": analysis.convergence_map(true_mixture, grid=51, optimizer=pyroem.EM(5000, 1e-6, accelerate=False)),
    "accelerated EM": analysis.convergence_map(true_mixture, grid=51, optimizer=pyroem.EM(5000, 1e-6)),
    "plain EM, means only": analysis.convergence_map(true_mixture, grid=51, learn="means"),
}
figure, axes = plt.subplots(1, 3, figsize=(11.5, 4), layout="constrained")
for ax, (name, convergence_map) in zip(axes, maps.items(), strict=True):
    pyroem.plot.convergence_map(convergence_map, ax, show="steps", legend=ax is axes[-1])
    ax.set_title(f"{name}\nmedian {convergence_map.steps.median()} steps")
    ax.collections[0].set_clim(1, 2000)
figure.savefig("figures/7_where_em_converges_steps.png")
