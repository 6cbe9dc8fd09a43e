"""For every Python that CI starts: by default the collector takes a third of a short PyTorch process."""

import atexit
import gc
import sys


@atexit.register
def skip_last_collections() -> None:
    if "pytest" not in sys.modules:  # there Triton would list its objects as leaks
        gc.freeze()


gc.set_threshold(1_000_000)
