# %% [markdown]
# # How do I analyse a mixture of regressions with a gating network?
#
# Each row follows one of K lines, and a gate gives the probability of each line from a second covariate. We write the
# program, choose K, read the estimates, and compute their intervals.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from torch.distributions import constraints

import pyroem

pyro.set_rng_seed(0)
dose, age = 4 * torch.rand(300) - 2, torch.randn(300)
is_responder = torch.bernoulli(torch.sigmoid(0.5 + 2 * age)).bool()
response = torch.where(is_responder, 1 + 1.5 * dose, -0.8 * dose) + 0.5 * torch.randn(300)
x = {"dose": dose, "age": age, "response": response}

# %% [markdown]
# ## The program
#
# x can be a dict. The gate is an ordinary `torch.nn` module: the fit estimates its parameters and leaves the module
# itself unchanged. It has K − 1 outputs, because K free logits would be determined only up to a shift.


# %%
def build_program(component_count):
    gate = torch.nn.Linear(1, component_count - 1) if component_count > 1 else None

    def program(x):
        intercepts = pyro.param("intercepts", torch.zeros(component_count))
        slopes = pyro.param("slopes", torch.zeros(component_count))
        scales = pyro.param("scales", torch.ones(component_count), constraint=constraints.positive)
        logits = torch.zeros(len(x["age"]), 1)
        if gate is not None:
            logits = torch.cat([logits, pyro.module("gate", gate)(x["age"][:, None])], -1)
        with pyro.plate("rows", len(x["age"])):
            z = pyro.sample("z", dist.Categorical(logits=logits))
            pyro.sample("response", dist.Normal(intercepts[z] + slopes[z] * x["dose"], scales[z]), obs=x["response"])

    return program


# %% [markdown]
# ## How many lines?
#
# The lines cross, so clustering the responses would not find them. Each fit therefore runs many starts as one batch.
# BIC ties two lines with three here. `select` ranks by `score`, which also penalises near-singular components.

# %%
selection = pyroem.select(x, range(1, 4), program=build_program, seed=0)
print(selection)
fit = selection.best

# %% [markdown]
# ## Estimates and standard errors
#
# `compute_standard_errors` inverts the observed information. It has the same keys and shapes as `fit.values`.
# Pyro names a module's parameters as in `gate$$$weight`.

# %%
errors = pyroem.compute_standard_errors(x, fit)
for name, values in fit.values.items():
    pairs = zip(values.flatten().tolist(), errors[name].flatten().tolist(), strict=True)
    print(f"{name:>14}:", ", ".join(f"{value:.2f} ± {error:.2f}" for value, error in pairs))

# %% [markdown]
# ## Intervals
#
# `bootstrap` refits under random row weights, and keeps each line at its index. Its replicates give an interval for
# any function of the parameters, such as the gate's probability. A gate with a hidden layer has redundant weights and
# so no standard errors, but its predictions get intervals in this way too.

# %%
uncertainty = pyroem.bootstrap(x, fit, 200, seed=0)
print(uncertainty)

# %% [markdown]
# The left panel shows the fitted lines, and the rows from blue to red by the responsibility of line 1. The right panel
# shows the gate's probability of line 1 against age, with its 95% interval.

# %%
ages = torch.linspace(-2.5, 2.5, 100)
weights, biases = (
    uncertainty.replicates[f"gate$$${name}"][uncertainty.used].view(-1, 1) for name in ("weight", "bias")
)
lower, median, upper = torch.sigmoid(weights * ages + biases).quantile(torch.tensor([0.025, 0.5, 0.975]), 0)

figure, (line_ax, gate_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
line_ax.scatter(dose, response, c=fit.responsibilities(x)[:, 1], s=10, cmap="coolwarm")
for intercept, slope in zip(fit.values["intercepts"].tolist(), fit.values["slopes"].tolist(), strict=True):
    line_ax.axline((0, intercept), slope=slope, color="black", linewidth=1)
line_ax.set(xlabel="dose", ylabel="response", title="Rows, by their responsibility")
gate_ax.fill_between(ages, lower, upper, alpha=0.3)
gate_ax.plot(ages, median)
gate_ax.set(xlabel="age", ylabel="probability of line 1", title="The gate, with its 95% interval")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/13_mixture_of_regressions.png")
