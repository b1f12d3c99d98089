# %% [markdown]
# # Why does EM never lower the likelihood?
#
# [Tutorial 2](2_em_from_scratch.py) maximised $Q$, and the log-likelihood $\ell$ rose. Let $r$ be the responsibilities
# under the old parameters $\theta$, and $r'$ those under any others, $\theta'$. Then
#
# $$\ell(\theta') - \ell(\theta) = \big[Q(\theta') - Q(\theta)\big] + \mathrm{KL}(r \,\|\, r').$$
#
# The Kullback–Leibler divergence, KL, is never negative, so a step that raises $Q$ raises $\ell$ by at least as much.
# The M-step maximises $Q$, so it cannot lower it. The output splits $Q$ into a term for the weights,
# $R = \sum r \log w'$, and one for the components, $S = \sum r \log \mathcal N(x \mid \mu', \sigma'^2)$.

# %%
import functools
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import pyroem
from pyroem import analysis

torch.manual_seed(0)
x = pyroem.SphericalMixture([0.6, 0.4], [[0.0], [3.0]], [1.0, 0.5]).sample((1000,)).double()
start = pyroem.SphericalMixture([0.5, 0.5], [[-0.5], [1.5]], [2.0, 2.0])


def record_iterates(optimizer):
    mixtures = []
    pyroem.fit(x, 2, optimizer, start=start, callback=lambda step: mixtures.append(step.mixture))
    return mixtures


em_iterates = record_iterates(pyroem.EM(max_iter=12, tol=0, accelerate=False))
terms = analysis.decompose(x, em_iterates[1], em_iterates[2])
print(f"gain {terms.gain:.4f} = R {terms.r_gain:.4f} + S {terms.s_gain:.4f} + KL {terms.kl:.4f}")

# %% [markdown]
# So $\ell(\theta) + Q(\theta') - Q(\theta)$ is a lower bound that is tangent to $\ell$ at $\theta$. The left panel
# shows both along one step. EM moves to the bound's maximum, and $\ell$ still rises beyond it, which acceleration
# exploits.
#
# The other panels split each step's gain into its two terms. For plain EM (middle), both are positive. L-BFGS (right)
# often lowers $Q$, and the divergence compensates. Nothing guarantees that, so its steps need the guard of
# [tutorial 4](4_em_or_gradient.py).

# %%
figure, (bound_ax, *gain_axes) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
pyroem.plot.lower_bound(analysis.lower_bound(x, em_iterates[1], em_iterates[2]), bound_ax).set_title("One step of EM")

lbfgs_iterates = record_iterates(pyroem.GradientMAP(max_iter=12, tol=0))
for ax, name, mixtures in zip(gain_axes, ("plain EM", "L-BFGS"), (em_iterates, lbfgs_iterates), strict=True):
    decompositions = [analysis.decompose(x, old, new) for old, new in itertools.pairwise(mixtures)]
    step_numbers = torch.arange(1, len(decompositions) + 1).numpy()
    ax.bar(step_numbers - 0.2, [step.q_gain.item() for step in decompositions], 0.4, color="0.25", label="gain of Q")
    ax.bar(step_numbers + 0.2, [step.kl.item() for step in decompositions], 0.4, color="0.7", label="KL")
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set(title=f"Each step of {name}", xlabel="step", ylabel="nats", yscale="symlog")
    ax.legend()

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/5_why_em_ascends.png")

# %% [markdown]
# The validation suite scores every step of an optimiser again, with the enumerated Pyro model. Plain EM needs
# no guard. Adam without one lowers the objective, so its three checks fail.

# %%
unguarded_adam = pyroem.GradientMAP(functools.partial(torch.optim.Adam, lr=0.5), guard=False)
optimizers = {"plain EM": pyroem.EM(accelerate=False), "Adam": unguarded_adam}
cases = pyroem.validation.cases()[:3]
print(pyroem.validation.validate(optimizers, problems=cases))
