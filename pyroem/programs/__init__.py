"""Tracing a Pyro program that contains a mixture: its latent variables, the terms of its log-density, and its guide."""

from pyroem.programs.guide import Guide

__all__ = ["Guide"]
