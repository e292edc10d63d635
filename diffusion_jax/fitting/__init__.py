"""Fitting a multistep solver to one model. docs/sampling.md describes the method."""
