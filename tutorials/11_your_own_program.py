# %% [markdown]
# # How do I fit a mixture inside my own Pyro program?
#
# Pass the program where the number of components would go. It may have any continuous latent sites and parameters, and
# needs no start and no learning rate. We begin with a mixture like that of [tutorial 2](2_em_from_scratch.py).

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Predictive

import pyroem
from pyroem.validation import Case, validate

pyro.set_rng_seed(0)
K, GROUP_COUNT = 3, 4
group_indices = torch.randint(GROUP_COUNT, (2000,))
true_weights = torch.tensor([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.3, 0.3, 0.4]])
x = pyroem.SphericalMixture(true_weights[group_indices], [[0.0, 0.0], [3.0, 0.0], [0.0, 3.0]], 1.0).sample()


def sample_components():
    with pyro.plate("components", K):
        means = pyro.sample("means", dist.Normal(torch.zeros(2), 10.0).to_event(1))
        return means, pyro.sample("variances", dist.LogNormal(0.0, 1.0))


def pooled_model(x):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(K)))
    means, variances = sample_components()
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("obs", pyroem.SphericalNormal(means[z], variances[z]), obs=x)


pooled_fit = pyroem.fit(x, pooled_model)
print(pooled_fit)

# %% [markdown]
# ## A grouped model
#
# Each row comes from a known group. The groups share the components, and have their own weights. Observing a
# `SphericalMixture` sums the assignment out, which is quicker than enumerating it.


# %%
def grouped_model(x):
    means, variances = sample_components()
    with pyro.plate("groups", GROUP_COUNT):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(K)))
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", pyroem.SphericalMixture(weights[group_indices], means, variances), obs=x)


fit = pyroem.fit(x, grouped_model)
print(fit.values["weights"].round(decimals=2))
print(f"BIC {pooled_fit.bic:.0f} pooled, and {fit.bic:.0f} grouped. Lower is better.")

# %% [markdown]
# ## Check monotonicity on your own program and data
#
# A program's M-step is numerical, but a rise of Q is still a rise of the objective
# ([tutorial 5](5_why_em_ascends.py)). The validation suite checks that: it scores every step again with Pyro's
# `TraceEnum_ELBO`.

# %%
print(validate(problems=[Case("my groups", x, grouped_model)]))
print(pyroem.compare(x, grouped_model))

# %% [markdown]
# ## Use the result in Pyro
#
# `fit.guide` goes into `Predictive` and `SVI`, and `fit.values` into `init_to_value` for NUTS.
#
# The figure has one column for each group. The top panels show the data, coloured by their most probable component.
# The bottom panels show rows drawn from the fit, which reproduce each group's weights.

# %%
predictive_sample = Predictive(poutine.uncondition(grouped_model), guide=fit.guide, num_samples=1)(x)["obs"][0]

figure, axes = plt.subplots(2, GROUP_COUNT, figsize=(11, 5.4), sharex=True, sharey=True, layout="constrained")
for index, (data_ax, sample_ax) in enumerate(axes.T):
    data_ax.scatter(*x[group_indices == index].T, c=fit.predict(x)[group_indices == index], s=5, vmin=0, vmax=K - 1)
    sample_ax.scatter(*predictive_sample[group_indices == index].T, color="0.5", s=5)
    data_ax.set_title(f"Group {index}")
axes[0, 0].set_ylabel("rows, by component")
axes[1, 0].set_ylabel("drawn from the fit")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/11_your_own_program.png")
