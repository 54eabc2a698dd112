"""Tracelang: a language and compiler for causal experiments on language models."""

__version__ = "0.1.0"
__all__ = ["__version__"]
