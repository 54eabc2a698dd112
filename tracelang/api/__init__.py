"""The Python API and the notebook magic. What is public is named in `tracelang.__all__`."""
