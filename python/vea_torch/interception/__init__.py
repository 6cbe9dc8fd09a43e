"""Catching the attention calls of an unchanged model, and telling which layer made each."""
