# %% [markdown]
# # What can I do with the Pyro model?
#
# [Tutorial 2](2_em_from_scratch.py) wrote the mixture as a Pyro program. `MixtureModel` is pyroem's own version. It
# samples the parameters $\theta$, which are `weights`, `variances` and `means`, and then for each row
#
# $$z \sim \text{Categorical}(w), \qquad x \sim \mathcal N(\mu_z, \sigma_z^2 I).$$
#
# The site `assignment` is $z$. With a prior, `fit` maximises $\log p(x, \theta)$, the log-likelihood plus the
# log-prior. The result is the **maximum a posteriori (MAP)** estimate: the mode of the **posterior**
# $p(\theta \mid x)$. `Prior.from_data` is a weak **conjugate** prior, which means that the M-step still has a closed
# form.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceEnum_ELBO, infer_discrete
from pyro.infer.autoguide import AutoNormal, init_to_value

import pyroem

pyro.set_rng_seed(0)
true_mixture = pyroem.SphericalMixture([0.4, 0.35, 0.25], [[0.0, 0.0], [4.0, 0.0], [0.0, 4.0]], [1.0, 0.6, 0.8])
x = true_mixture.sample((120,))

model = pyroem.MixtureModel(3, prior=pyroem.Prior.from_data(x, 3))
fit = pyroem.fit(x, model)

# %% [markdown]
# ## Enumeration
#
# Pyro's loss is minus the evidence lower bound (**ELBO**). It takes a **guide**, a program that approximates the
# posterior of the unknown sites. With the parameters fixed at the fit, only $z$ is unknown. `TraceEnum_ELBO` sums over
# its values, as the E-step does, so the guide is empty and the ELBO is exactly $\log p(x, \theta)$.

# %%
conditioned_model = poutine.condition(model, fit.values)
log_joint = -TraceEnum_ELBO(max_plate_nesting=1).loss(conditioned_model, lambda x: None, x)
print(f"Pyro: {log_joint:.3f}   EM: {fit.history[-1]:.3f}")

# %% [markdown]
# ## Posterior assignments
#
# `infer_discrete` draws each row's component from its posterior, which is the row's responsibilities. At temperature 0
# it takes the most probable.

# %%
trace = poutine.trace(infer_discrete(conditioned_model, first_available_dim=-2, temperature=0)).get_trace(x)
print("Same as predict:", torch.equal(trace.nodes["assignment"]["value"], fit.predict(x)))

# %% [markdown]
# ## NUTS from the EM fit
#
# A fit is a point estimate. The No-U-Turn Sampler (**NUTS**), a Markov chain Monte Carlo method, draws parameters from
# the posterior. Permuting the components gives the same density, so the posterior has one mode for each permutation.
# These clusters are far enough apart that a chain from the fit stays in its mode. Where clusters overlap, it may not.
#
# `model.marginal` is the same model with $z$ already summed out, which is faster.

# %%
init_strategy = init_to_value(values=fit.values)
mcmc = MCMC(NUTS(model.marginal, init_strategy=init_strategy), num_samples=300, warmup_steps=150, disable_progbar=True)
mcmc.run(x)
mean_samples = mcmc.get_samples()["means"]
print("Posterior standard deviations of the means:\n", mean_samples.std(0))

# %% [markdown]
# ## SVI with an autoguide
#
# Stochastic variational inference (**SVI**) fits a guide by maximising the ELBO. `AutoNormal` builds a guide of
# independent Gaussians. Started at the fit, it finds about the same standard deviations as NUTS.

# %%
guide = AutoNormal(model.marginal, init_loc_fn=init_strategy)
svi = SVI(model.marginal, guide, pyro.optim.ClippedAdam({"lr": 0.03, "lrd": 0.995}), Trace_ELBO())
for _ in range(500):
    svi.step(x)
print("The same by SVI:\n", guide.scales.means.detach())

# %% [markdown]
# ## A prior of your own
#
# Say that we expect most coordinates of the means to be near 0, but not all. A Cauchy prior says that. It is
# not conjugate, so the M-step has no closed form. `GradientMAP` needs none, and EM would raise Q numerically.


# %%
class CauchyPriorModel(pyroem.MixtureModel):
    def means_prior(self, like, variances):
        return dist.Cauchy(like, 0.03).expand((self.components, len(like))).to_event(2)


cauchy_fit = pyroem.fit(x, CauchyPriorModel(3), pyroem.GradientMAP(), start=fit.mixture)
print("Conjugate prior:\n", fit.mixture.means, "\nCauchy prior:\n", cauchy_fit.mixture.means)

# %% [markdown]
# The left panel shows the EM fit. The right panel shows the means: the NUTS draws surround EM's estimates, and the
# Cauchy prior shrinks the small coordinates almost to 0.

# %%
figure, (fit_ax, means_ax) = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
pyroem.plot.mixture(fit, x, fit_ax).set_title("The EM fit, with circles at 2σ")
means_ax.plot(*mean_samples.flatten(0, 1).T, ".", color="0.75", markersize=3, label="NUTS draws")
means_ax.plot(*fit.mixture.means.T, "+", color="#0072B2", markersize=12, label="EM, conjugate prior")
means_ax.plot(*cauchy_fit.mixture.means.T, "x", color="#D55E00", markersize=9, label="GradientMAP, Cauchy prior")
means_ax.set(title="The means", xlabel="dimension 0", ylabel="dimension 1", aspect="equal")
means_ax.legend(loc="upper right")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/3_pyro_model.png")
