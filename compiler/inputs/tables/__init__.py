"""Reads tables from CSV, TSV, Excel and JSON files."""
