# %% [markdown]
# # How would a statistician analyse a mixture?
#
# Two classic data sets: the speeds of 82 galaxies in thousands of km/s (Roeder, 1990), and the minutes between 272
# eruptions of Old Faithful (Azzalini and Bowman, 1990). We choose the number of components, test it, give intervals,
# check the fit, and then sample the posterior. The last part needs ArviZ.

# %%
from pathlib import Path

import arviz
import matplotlib.pyplot as plt
import pyro
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value

import pyroem

GALAXIES = """
9.172 9.35 9.483 9.558 9.775 10.227 10.406 16.084 16.17 18.419 18.552 18.6 18.927 19.052 19.07 19.33 19.343 19.349
19.44 19.473 19.529 19.541 19.547 19.663 19.846 19.856 19.863 19.914 19.918 19.973 19.989 20.166 20.175 20.179 20.196
20.215 20.221 20.415 20.629 20.795 20.821 20.846 20.875 20.986 21.137 21.492 21.701 21.814 21.921 21.96 22.185 22.209
22.242 22.249 22.314 22.374 22.495 22.746 22.747 22.888 22.914 23.206 23.241 23.263 23.484 23.538 23.542 23.666 23.706
23.711 24.129 24.285 24.289 24.366 24.717 24.99 25.633 26.69 26.995 32.065 32.789 34.279
"""
WAITING_TIMES = """
79 54 74 62 85 55 88 85 51 85 54 84 78 47 83 52 62 84 52 79 51 47 78 69 74 83 55 76 78 79 73 77 66 80 74 52 48 80 59
90 80 58 84 58 73 83 64 53 82 59 75 90 54 80 54 83 71 64 77 81 59 84 48 82 60 92 78 78 65 73 82 56 79 71 62 76 60 78
76 83 75 82 70 65 73 88 76 80 48 86 60 90 50 78 63 72 84 75 51 82 62 88 49 83 81 47 84 52 86 81 75 59 89 79 59 81 50
85 59 87 53 69 77 56 88 81 45 82 55 90 45 83 56 89 46 82 51 86 53 79 81 60 82 77 76 59 80 49 96 53 77 77 65 81 71 70
81 93 53 89 45 86 58 78 66 76 63 88 52 93 49 57 77 68 81 81 73 50 85 74 55 77 83 83 51 78 84 46 83 55 81 57 76 84 77
81 87 77 51 78 60 82 91 53 78 46 77 84 49 83 71 80 49 75 64 76 53 94 55 76 50 82 54 75 78 79 78 78 70 79 70 54 86 50
90 54 54 77 79 64 75 47 86 63 85 82 57 82 67 74 54 83 73 73 88 80 71 83 56 79 78 84 58 83 43 60 75 81 46 90 46 74
"""
galaxies, waiting_times = (
    torch.tensor([*map(float, text.split())], dtype=torch.float64) for text in (GALAXIES, WAITING_TIMES)
)
pyro.set_rng_seed(0)

# %% [markdown]
# ## How many components?
#
# BIC gives one answer. The likelihood-ratio test compares K with K + 1. Its statistic has no χ² distribution, so the
# test simulates it from the smaller fit. Variational EM takes K as an upper bound, and removes unused components.

# %%
fits = {}
for name, x in (("Galaxies", galaxies), ("Old Faithful", waiting_times)):
    fits[name] = pyroem.select(x, range(1, 7)).best
    retained_count = pyroem.fit(x, 10, pyroem.VariationalEM()).model.components
    print(f"{name}: BIC picks {fits[name].model.components}, and variational EM keeps {retained_count}")
    for null_component_count in (1, 2, 3):
        print("   ", pyroem.likelihood_ratio_test(x, null_component_count))

# %% [markdown]
# All three agree on two components for the geyser. The galaxies have three groups: a main one, and a few slow and a
# few fast ones. The test finds no need for a fourth, though with 82 rows it has little power.
#
# ## Intervals, the density and a Q-Q plot
#
# `bootstrap` gives intervals for Old Faithful's parameters. In the figure, the galaxies are at the top and Old
# Faithful is below. The left panels show the fitted density over a histogram. The right panels plot the data's
# quantiles against the mixture's: points near the line indicate a good fit.

# %%
print(pyroem.bootstrap(waiting_times, fits["Old Faithful"]))

figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
for (density_ax, quantile_ax), (name, fit), x in zip(axes, fits.items(), (galaxies, waiting_times), strict=True):
    pyroem.plot.mixture(fit, x, density_ax).set_title(name)
    expected_quantiles = fit.mixture.icdf((torch.arange(len(x)) + 0.5) / len(x))
    quantile_ax.plot(expected_quantiles, expected_quantiles, color="0.7")
    quantile_ax.plot(expected_quantiles, x.sort().values, ".")
    quantile_ax.set(xlabel="quantiles of the mixture", ylabel="quantiles of the data")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/12_galaxies_and_geyser.png")

# %% [markdown]
# ## The posterior, by NUTS
#
# As in [tutorial 3](3_pyro_model.py), permuting the components leaves the density unchanged. A chain may swap them,
# and two chains may order them differently. That is *label switching*: averages over such draws mix the components,
# and the convergence diagnostic R-hat is large. So sort the components of each draw, here by their means, before any
# summary.

# %%
model = pyroem.MixtureModel(2, prior=pyroem.Prior.from_data(waiting_times, 2))
init_strategy, chains = init_to_value(values=pyroem.fit(waiting_times, model).values), []
for _ in range(2):
    mcmc = MCMC(NUTS(model.marginal, init_strategy=init_strategy, max_tree_depth=4), 250, 100, disable_progbar=True)
    mcmc.run(waiting_times)
    chains.append(mcmc.get_samples())
samples = {name: torch.stack([chain[name] for chain in chains]).squeeze(-1) for name in chains[0]}
order = samples["means"].argsort(-1)
print(arviz.summary({name: values.gather(-1, order).numpy() for name, values in samples.items()}))

# %% [markdown]
# Variational EM gives a posterior in closed form, in milliseconds. It takes the assignments to be independent of the
# parameters, so where clusters overlap, as these do a little, its intervals are too narrow.

# %%
means = pyroem.fit(waiting_times, model, pyroem.VariationalEM()).posterior["means"]
print("Standard deviations of the means:", means.stddev.flatten()[means.mean.flatten().argsort()])
