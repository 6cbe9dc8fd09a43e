"""The calls that users make, and the choice of a backend for each."""
