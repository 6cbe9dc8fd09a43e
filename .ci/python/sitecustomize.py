"""For every Python that CI starts: by default the collector takes a third of a short PyTorch process."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)  # or it walks every object several times at the end
