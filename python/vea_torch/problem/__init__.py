"""What a call means: its tensors, its mask and its options, each in one form."""
