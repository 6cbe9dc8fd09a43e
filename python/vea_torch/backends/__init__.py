"""What can compute a problem: vea's kernels, a recipe, a user's kernel, or PyTorch."""
