"""The values and the state that every part of the front end uses."""
