# %% [markdown]
# # How does EM work?
#
# The mixture of [tutorial 1](1_quick_start.py) generates each row in two stages. It draws a component $z$ with
# probability $w_z$, and then draws $x \sim \mathcal N(\mu_z, \sigma_z^2 I)$. The data record $x$ and not $z$, so $z$
# is a **latent assignment**.
#
# If the assignments were known, each component's mean would be the average of its rows. If the parameters were known,
# Bayes' rule would give the probabilities of the assignments. Expectation maximisation (EM) alternates the two.
#
# We draw $N = 600$ rows with $D = 2$ columns from $K = 3$ components. `SphericalMixture` takes their weights, means
# and variances.

# %%
import math
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyroem

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x = pyroem.SphericalMixture([0.5, 0.3, 0.2], [[0.0, 0.0], [5.0, 1.0], [2.0, 4.0]], [1.0, 0.7, 0.3]).sample((600,))
start = pyroem.SphericalMixture(torch.ones(3) / 3, [[-2.0, 3.0], [1.0, -2.0], [0.0, 4.0]], 1.0)  # a poor guess

# %% [markdown]
# ## The E-step
#
# The expectation step computes the **responsibility** of component $k$ for row $n$, which is the probability that it
# generated that row:
#
# $$r_{nk} = p(z_n = k \mid x_n) = \frac{w_k \, \mathcal N(x_n \mid \mu_k, \sigma_k^2 I)}{p(x_n)}.$$
#
# The denominator is the sum of the numerators, and the log-likelihood is $\sum_n \log p(x_n)$.


# %%
def compute_log_joint(weights, means, variances):
    """log p(x, z) for each row and component, shape (N, K)."""
    squared_distances = (x[:, None] - means).square().sum(-1)
    return weights.log() - squared_distances / (2 * variances) - x.shape[1] / 2 * (2 * math.pi * variances).log()


log_joint = compute_log_joint(start.weights, start.means, start.variances)
responsibilities = log_joint.softmax(-1)
print("responsibilities of the first row:", responsibilities[0])
print(f"log-likelihood {log_joint.logsumexp(-1).sum():,.1f}")

# %% [markdown]
# ## The M-step
#
# The maximisation step holds the responsibilities fixed, and gives row $n$ the weight $r_{nk}$ in component $k$. It
# maximises the weighted sum of $\log p(x, z)$, which is the **Q function**:
#
# $$Q(w, \mu, \sigma^2) = \sum_{n,k} r_{nk} \left[\log w_k + \log \mathcal N(x_n \mid \mu_k, \sigma_k^2 I)\right].$$
#
# It has no sum inside a logarithm, so its maximum has a closed form. With $N_k = \sum_n r_{nk}$,
#
# $$w_k = \frac{N_k}{N}, \qquad \mu_k = \frac{1}{N_k} \sum_n r_{nk} x_n, \qquad
#   \sigma_k^2 = \frac{1}{D N_k} \sum_n r_{nk} \lVert x_n - \mu_k \rVert^2.$$

# %%
counts = responsibilities.sum(0)
weights = counts / len(x)
means = responsibilities.T @ x / counts[:, None]
variances = (responsibilities * (x[:, None] - means).square().mean(-1)).sum(0) / counts

new_log_joint = compute_log_joint(weights, means, variances)
print(f"Q rose by {(responsibilities * (new_log_joint - log_joint)).sum():,.1f}")
print(f"the log-likelihood rose by {(new_log_joint.logsumexp(-1) - log_joint.logsumexp(-1)).sum():,.1f}")

# %% [markdown]
# The log-likelihood rose by more than Q. [Tutorial 5](5_why_em_ascends.py) shows why it never rises by less.
#
# ## The loop
#
# `pyroem.e_step` and `pyroem.m_step` are those two steps. The E-step returns the sums that the M-step needs, so it
# never stores the responsibilities.

# %%
iterates = [start]
for _ in range(30):
    statistics = pyroem.e_step(x, iterates[-1])
    iterates.append(pyroem.m_step(statistics))
torch.testing.assert_close(iterates[1].means, means)  # the step that was written out above
print(f"log-likelihood {statistics.log_likelihood:,.3f}")

# %% [markdown]
# The panels show the mixture after 0, 1, 5 and 30 steps. Each circle is a component, with a radius of two standard
# deviations, and each row has the colour of its most probable component. The first step moves the components onto the
# data. By step 30, each fits one cluster.

# %%
figure, axes = plt.subplots(1, 4, figsize=(12, 3.2), sharex=True, sharey=True, layout="constrained")
for ax, index in zip(axes, (0, 1, 5, 30), strict=True):
    pyroem.plot.mixture(iterates[index], x, ax).set(title=f"step {index}", adjustable="box")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/2_em_from_scratch.png")

# %% [markdown]
# `pyroem.plot.animate_fit` takes the arguments of `fit`, and shows the steps as an animation. In a notebook, display
# its `to_jshtml()`.

# %%
animation = pyroem.plot.animate_fit(x, 3, start=start, max_frame_count=12)
animation.save("figures/2_em_from_scratch.gif", writer="pillow", dpi=70)
plt.close()

# %% [markdown]
# ![The three components moving onto their clusters](pictures/2_em_from_scratch.gif)
#
# ## The same through `fit`
#
# `fit` runs that loop, and decides when to stop. With `accelerate=False` and the same start, it takes the same steps.
# By default it also chooses the start, and **accelerates** EM by extrapolating its steps. It reaches the same optimum
# here.

# %%
plain_fit = pyroem.fit(x, 3, pyroem.EM(max_iter=30, tol=0, accelerate=False), start=start)
torch.testing.assert_close(plain_fit.mixture.means, iterates[-1].means)
print(pyroem.fit(x, 3))

# %% [markdown]
# ## The same through Pyro
#
# A Pyro **program** is a function in which each `pyro.sample` call declares a random variable, or **site**. A `plate`
# marks independent draws, and `obs=` attaches the data. The last two lines below are the mixture's two stages. The
# lines before them give each parameter a **prior**, its distribution before any data are seen.
#
# `fit` finds the discrete site `z`, and **enumerates** it: it evaluates all $K$ values to get the responsibilities.
# These priors are nearly flat, so it reaches the same log-likelihood.


# %%
def model(x):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    with pyro.plate("components", 3):
        means = pyro.sample("means", dist.Normal(torch.zeros(2), 100.0).to_event(1))
        scales = pyro.sample("scales", dist.HalfNormal(100.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Normal(means[z], scales[z].unsqueeze(-1)).to_event(1), obs=x)


print(f"log-likelihood {pyroem.fit(x, model).log_likelihood:,.3f}")

# %% [markdown]
# ## k-means is the limit
#
# Give the components equal weights and one fixed variance, and let that variance shrink. Each responsibility tends to 0
# or 1, so the E-step picks the nearest mean and the M-step averages its rows. That is Lloyd's algorithm for k-means,
# which `fit_kmeans` runs.

# %%
codebook = pyroem.fit_kmeans(x, 3, start=iterates[-1]).mixture
for variance in (3.0, 0.3, 0.003):
    limit_model = pyroem.MixtureModel(3, fixed={"weights": [1 / 3] * 3, "variances": variance})
    distance = torch.dist(pyroem.fit(x, limit_model, start=codebook).mixture.means, codebook.means)
    print(f"σ² = {variance}: the means are {distance:.4f} from those of k-means")
