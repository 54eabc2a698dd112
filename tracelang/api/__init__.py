"""The Python API and the notebook magic. `tracelang.__all__` lists the public names."""
