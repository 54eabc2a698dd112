"""What Tracelang knows about models: the table of components and the table of families."""
