"""Print the evidence for one claim of docs/theory.md: python -m pyroem.analysis CLAIM."""

import argparse
import functools
from collections.abc import Callable, Iterable
from typing import Any

from pyroem import analysis
from pyroem.analysis import OUTCOMES, Findings, Setting, separation_for
from pyroem.optimizers import EM
from pyroem.utils.formatting import format_table


def _format_estimates(findings: Findings, names: Iterable[str]) -> list[str]:
    return [f"{findings.mean(name):.3f} ± {findings.standard_error(name):.3f}" for name in names]


def _print_table(
    experiment: Callable[[Setting], Findings], variants: list[dict[str, Any]], names: list[str], **defaults: Any
) -> None:
    """Print the measurements `names`, with one table row per variant. A variant overrides fields of `defaults`."""
    table_rows = []
    for variant in variants:
        findings = experiment(Setting(**defaults | variant))
        label = ", ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in variant.items()
        )
        table_rows.append([label or "base", *_format_estimates(findings, names)])
    print(format_table(["setting", *names], table_rows), end="\n\n")


def report_concentration() -> None:
    names = [
        f"{mean} mean: {measurement}"
        for mean in ("own", "other")
        for measurement in ("average inside", "rows outside", "every row inside")
    ]
    variants = [{}, {"dims": 500}, {"rows": 200}, {"rows": 20_000}, {"separation": 8}]
    _print_table(analysis.concentration, variants, names)


def report_subspace() -> None:
    variants = [{"dims": dims, "separation": separation} for dims in (50, 500) for separation in (2, 4, 8)]
    variants += [{"rows": 20_000}, {"components": 5}]
    _print_table(analysis.subspace, variants, ["distance in σ", "separation kept"])


def report_projection() -> None:
    variants: list[dict[str, Any]] = [{}, {"separation": 2}, {"separation": 8}]
    variants += [{"dims": 500}, {"dims": 500, "separation": 2}]
    variants += [{"guess_error": 0}, {"guess_error": 0.5}, {"guess_error": 4}]
    variants += [{"sigma": 0.25}, {"sigma": 0.23}, {"components": 5}]
    quantities = ("responsibility", "S without its constant", "S", "R", "Q")
    _print_table(analysis.first_step, variants, ["rows not lowered", *(f"{name} rises" for name in quantities)])


def report_convergence_maps() -> None:
    for learn, max_iter in (("all", 50), ("all", 500), ("means", 500)):
        optimizer = EM(max_iter, 1e-6, accelerate=False)
        table_rows = []
        for overlap in (0.02, 0.07, 0.075, 0.08, 0.09, 0.10, 0.11, 0.15, 0.25):
            truth = Setting(dims=1, separation=separation_for(overlap)).truth()
            results = [
                analysis.convergence_map(truth, grid=41, learn=learn, optimizer=optimizer, seed=seed)
                for seed in range(10)
            ]
            findings = Findings(result.shares() | {"steps": result.steps.double().median()} for result in results)
            table_rows.append([f"{overlap:.1%}", *_format_estimates(findings, findings.keys())])
        print(f"Learning {learn}, at most {max_iter} steps, over 10 data sets:")
        print(format_table(["overlap", *OUTCOMES, "median steps"], table_rows), end="\n\n")


def report_random_starts() -> None:
    variants: list[dict[str, Any]] = [{}, {"separation": separation_for(0.02)}, {"separation": separation_for(0.15)}]
    variants += [{"rows": 100}, {"rows": 10_000}, {"dims": 10}, {"dims": 100}, {"sigma_ratio": 2}, {"sigma_ratio": 0.5}]
    variants += [{"components": 3}, {"components": 5, "dims": 5}]
    for max_iter, tol in ((50, 1e-7), (500, 1e-7), (5000, 0)):
        print(f"At most {max_iter} steps, with tol={tol}:")
        experiment = functools.partial(analysis.random_starts, optimizer=EM(max_iter, tol, accelerate=False))
        _print_table(
            experiment, variants, list(OUTCOMES), dims=1, rows=1000, separation=separation_for(0.07), trials=400
        )


if __name__ == "__main__":
    commands = {
        "concentration": report_concentration,
        "subspace": report_subspace,
        "projection": report_projection,
        "maps": report_convergence_maps,
        "starts": report_random_starts,
    }
    parser = argparse.ArgumentParser(prog="python -m pyroem.analysis", description="Measure a claim about EM.")
    parser.add_argument("claim", choices=commands)
    commands[parser.parse_args().claim]()
