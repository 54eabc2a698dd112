"""What Tracelang knows about models: the table of components, the table of families, and the facts in a config."""
