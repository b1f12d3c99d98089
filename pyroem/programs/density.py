"""A program's log-density, split into one term per mixture and the remaining sites."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pyro.distributions import ZeroInflatedDistribution
from torch import Tensor
from torch.distributions import Categorical, MixtureSameFamily

from pyroem.distributions import SphericalMixture, densities
from pyroem.programs.sites import Site, append_dims, compute_log_prob
from pyroem.programs.terms import Factor, FactoredTerm, SphericalTerm, Term


class Density(NamedTuple):
    """The log-density of one run of a program."""

    terms: list[Term]
    others: list[tuple[Site, Tensor]]  # the sites in no term, with their unscaled log-densities of batch shape

    def find_term(self, site: Site) -> Term | None:
        """Return the term whose plates enclose `site`, if any."""
        return next((term for term in self.terms if term.plates and term.plates <= site.plates), None)

    def list_row_sites(self) -> list[tuple[Site, Tensor, Term]]:
        """Return the observed `others` that are part of a term's rows, each with that term."""
        observed = ((site, log_probs, self.find_term(site)) for site, log_probs in self.others if site.is_observed)
        return [(site, log_probs, term) for site, log_probs, term in observed if term is not None]

    def sum_others(self) -> dict[str, Tensor]:
        """Return the scaled total of each of `others`, in float64."""
        return {site.name: (log_probs * site.scale).sum(dtype=torch.float64) for site, log_probs in self.others}

    def compute_log_likelihood(self) -> Tensor:
        """Return the log-density of the rows, which excludes the priors."""
        totals = self.sum_others()
        parts = [totals[site.name] for site, _, _ in self.list_row_sites()]
        return torch.stack([*parts, *(term.compute_log_likelihood() for term in self.terms)]).sum()

    def compute_sample_size(self) -> float:
        """Return the total weight of the rows. Terms in the same plates share their rows."""
        sizes = [(term.row_key, term.row_weights.sum().item()) for term in self.terms]
        return sum(dict(sorted(sizes, key=lambda pair: pair[1])).values())

    def reweight(self, multipliers: list[Tensor]) -> "Density":
        """Multiply the weights of each term's rows, in place, and of the other sites in its plates."""
        multiplier_of = dict(zip(self.terms, multipliers, strict=True))
        for each in self.terms:
            each.weight = each.weight * multiplier_of[each]
        others = [
            (site._replace(scale=site.scale * multiplier_of[term]) if (term := self.find_term(site)) else site, values)
            for site, values in self.others
        ]
        return Density(self.terms, others)


def build_density(sites: list[Site], plate_dims: int, factors: Mapping[str, Factor] | None = None) -> Density:
    """Group the `sites` of one run into mixture terms and remaining log-densities.

    Args:
        factors: the dependents of the one assignment, by name, if it was not enumerated by broadcasting.

    Raises:
        TypeError: if there is no mixture, or if a site depends on more than one assignment.
    """
    assignments = {site.enumerated_dim: site for site in sites if site.enumerated_dim is not None}
    dependents = {dim: list((factors or {}).values()) for dim in assignments}
    independent_sites = []
    for site in sites:
        if site.enumerated_dim is not None or site.name in (factors or ()):
            continue
        if (dim := _find_enumerated_dim(site, assignments, plate_dims)) is None:
            independent_sites.append(site)
            continue
        log_probs = site.compute_element_log_probs()
        shape = log_probs.shape[log_probs.dim() - plate_dims - site.element_dims :]
        dependents[dim].append(Factor(site, log_probs.reshape(-1, *shape)))

    observed = [site for site in independent_sites if site.is_observed]
    terms: list[Term] = [SphericalTerm(site) for site in observed if type(site.distribution) is SphericalMixture]
    terms += [_build_assignment_term(site, dependents[dim], plate_dims) for dim, site in assignments.items()]
    # Beside an explicit mixture, such a distribution is an ordinary likelihood, so that `predict` needs no site.
    mixture_types = MixtureSameFamily, ZeroInflatedDistribution
    terms = terms or [_build_implicit_term(site) for site in observed if isinstance(site.distribution, mixture_types)]
    if not terms:
        raise TypeError(
            "The program contains no mixture: it must sample a discrete assignment per row, or observe a "
            "SphericalMixture, a MixtureSameFamily or a zero-inflated distribution. "
            f"Its sites are {[site.name for site in sites][:10]}."
        )
    others = [site for site in independent_sites if all(site.name != term.name for term in terms)]
    return Density(terms, [(site, site.sum_elements(site.compute_element_log_probs())) for site in others])


def count_components(assignment: Site) -> int:
    return len(assignment.distribution.enumerate_support(expand=False))


def _find_enumerated_dim(site: Site, assignments: Mapping[int, Site], plate_dims: int) -> int | None:
    """Return the dimension of the assignment that `site` depends on, or None."""
    shape = site.batch_shape
    if len(shape) <= plate_dims:
        return None
    # An assignment with K = 1 has a dimension of size 1, which only the rank of `shape` reveals.
    dims = [dim for dim in range(-len(shape), -plate_dims) if shape[dim] > 1] or [-len(shape)]
    if len(dims) > 1 or dims[0] not in assignments or shape[dims[0]] != len(assignments[dims[0]].value):
        names = [assignments[dim].name for dim in dims if dim in assignments]
        raise TypeError(
            f"The site {site.name!r} has batch shape {shape}, and depends on the assignments {names}. "
            "Use one assignment per row, and index so that it broadcasts, as pyro.ops.indexing.Vindex does."
        )
    return dims[0]


def _build_assignment_term(site: Site, factors: list[Factor], plate_dims: int) -> FactoredTerm:
    if not site.plates or not any(factor.site.is_observed for factor in factors):
        raise TypeError(
            f"The discrete site {site.name!r} must be inside `with pyro.plate(name, row_count):`, and an observed site "
            "must depend on it"
        )
    prior = site.distribution
    shape = (1,) * (plate_dims - len(prior.batch_shape)) + tuple(prior.batch_shape)
    for dependent, _, row_index in factors:
        if row_index is None and not site.plates <= dependent.plates:
            raise TypeError(
                f"The site {dependent.name!r} must be inside the plates of {site.name!r}, {sorted(site.plates)}. "
                "Only a program with a single assignment site may index it by group."
            )
        scale = site.scale
        if row_index is not None and isinstance(scale, Tensor):
            scale = scale.expand(shape).flatten()[row_index]
        if not torch.as_tensor(dependent.scale == scale).all():
            raise TypeError(
                f"The sites {site.name!r} and {dependent.name!r} must have the same poutine.scale. "
                "To count each row several times, enclose both in it."
            )
    if isinstance(prior, Categorical):  # its `log_prob` would gather from K copies of the logits
        log_prior = densities.move_components_first(prior.logits, plate_dims)
    else:
        values = prior.enumerate_support(expand=False)
        log_prior = prior.log_prob(values.reshape(-1, *[1] * plate_dims, *prior.event_shape))
    return FactoredTerm(site, shape, log_prior, factors)


def _build_implicit_term(site: Site) -> FactoredTerm:
    """Return the term of a `MixtureSameFamily`, or of a zero-inflated distribution, whose component 0 is the zero."""
    distribution, shape = site.distribution, site.element_shape
    scale = append_dims(site.scale, site.element_dims) if isinstance(site.scale, Tensor) else site.scale
    site = site._replace(scale=scale, element_dims=0)
    if isinstance(distribution, MixtureSameFamily):
        log_weights = distribution.mixture_distribution.logits.log_softmax(-1)
        site, log_probs = _split_components(site, distribution.component_distribution)
    else:
        gate_logits = distribution.gate_logits
        log_weights = torch.nn.functional.logsigmoid(torch.stack([gate_logits, -gate_logits], -1))
        log_probs = compute_log_prob(distribution.base_dist, site.value)
        log_probs = torch.stack([torch.zeros_like(log_probs).where(site.value == 0, -math.inf), log_probs])
    log_probs = log_probs if site.mask is None else log_probs.where(site.mask, 0)
    log_prior = densities.move_components_first(log_weights, len(shape))
    return FactoredTerm(site, shape, log_prior, [Factor(site, log_probs)])


def _split_components(site: Site, components: Any) -> tuple[Site, Tensor]:
    """Return `site` with the elements of `components` as its own, and their log-densities (K, *batch, *elements)."""
    event_dims, element_dims = len(components.event_shape), 0
    while isinstance(components, torch.distributions.Independent):
        element_dims, components = element_dims + components.reinterpreted_batch_ndims, components.base_dist
    log_probs = compute_log_prob(components, site.value.unsqueeze(-1 - event_dims)).movedim(-1 - element_dims, 0)
    mask = None if site.mask is None else append_dims(site.mask, element_dims)
    return site._replace(distribution=components, mask=mask, element_dims=element_dims), log_probs
