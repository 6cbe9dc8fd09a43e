"""Other libraries' interfaces, computed by vea."""
