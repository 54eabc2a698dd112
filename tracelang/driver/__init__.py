"""Joins the compiler to the runtime: compiles a document, runs it, and records what ran."""
