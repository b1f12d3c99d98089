"""Enumeration of an assignment that a program does not broadcast, as in z[group], by one run for each component."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyroem.programs.density import count_components
from pyroem.programs.sites import Site
from pyroem.programs.terms import Factor

type Runner = Callable[[Tensor], list[Site]]
"""Runs the program with the given component index of each row."""

_CHECK_COUNT = 4  # random assignments, under which the dependence that was found must hold


class Dependence(NamedTuple):
    """The sites that depend on the assignment."""

    component_count: int
    row_indices: dict[str, Tensor]  # `Factor.row_index` of each
    is_known: bool = True  # False if K = 1 hides which row each observation belongs to


def enumerate_sequentially(run: Runner, first_sites: list[Site], dependence: Dependence) -> dict[str, Factor]:
    """Return the factors by name. `first_sites` are those of the run in which every row has component 0."""
    runs = [first_sites, *(run(torch.tensor(component)) for component in range(1, dependence.component_count))]
    return {
        site.name: Factor(
            site,
            torch.stack([sites[index].compute_element_log_probs() for sites in runs]),
            dependence.row_indices[site.name],
        )
        for index, site in enumerate(first_sites)
        if site.name in dependence.row_indices
    }


@torch.no_grad()
def find_dependence(run: Runner) -> Dependence:
    """Find the row whose assignment each observation depends on, one bit of the row's index at a time.

    Raises:
        TypeError: if an observation depends on the assignments of several rows.
    """
    sites = run(torch.tensor(0))
    position = next(index for index, site in enumerate(sites) if site.enumerated_dim is not None)
    assignment, later_sites = sites[position], sites[position + 1 :]
    component_count, shape = count_components(assignment), assignment.distribution.batch_shape
    rows = torch.arange(math.prod(shape), device=assignment.value.device).view(shape)
    observed = [site for site in later_sites if site.is_observed and site.plates]
    if component_count == 1:
        is_nested = all(assignment.plates <= site.plates for site in observed)
        return Dependence(1, {site.name: _index_rows(site, rows, is_nested) for site in observed}, is_nested)

    def compute_log_probs(components: Tensor) -> list[Tensor]:
        later = run(components)[position + 1 :]
        return [site.sum_elements(site.compute_element_log_probs()).nan_to_num() for site in later]

    tables = [*map(torch.stack, zip(*(compute_log_probs(k + 0 * rows) for k in range(component_count)), strict=True))]
    indices = [torch.zeros_like(table[0], dtype=torch.int64) for table in tables]
    for bit in range(rows.numel().bit_length()):
        for component in range(1, component_count):
            log_probs = compute_log_probs(component * (rows >> bit & 1))
            indices = [i | (new != table[0]) * 2**bit for i, new, table in zip(indices, log_probs, tables, strict=True)]
    generator = torch.Generator().manual_seed(0)
    for components in torch.randint(component_count, (_CHECK_COUNT, *shape), generator=generator).to(rows):
        for site, index, table, actual in zip(later_sites, indices, tables, compute_log_probs(components), strict=True):
            if index.max() >= rows.numel() or not actual.equal(table.gather(0, components.flatten()[index][None])[0]):
                raise TypeError(
                    f"An observation of {site.name!r} depends on several values of {assignment.name!r}, or its density "
                    "changes from run to run. Each observation may depend on one assignment."
                )
    triples = zip(later_sites, indices, tables, strict=True)
    row_indices = {site.name: index for site, index, table in triples if (table != table[0]).any()}
    # The other observations in the same plates belong to the same rows.
    plate_indices = {site.plates: row_indices[site.name] for site in later_sites if site.name in row_indices}
    companions = {site.name: plate_indices[site.plates] for site in observed if site.plates in plate_indices}
    return Dependence(component_count, companions | row_indices)


def _index_rows(site: Site, rows: Tensor, is_nested: bool) -> Tensor:
    """With one component, any division of the observations among the `rows` has the same likelihood."""
    if is_nested:
        return rows.expand(site.batch_shape)
    return torch.arange(math.prod(site.batch_shape), device=rows.device).view(site.batch_shape) % rows.numel()
