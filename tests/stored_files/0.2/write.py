"""Writes the recording, with the release's own vea_torch: see ../README.md."""

import torch
import vea_torch
from model import Model

with torch.no_grad(), vea_torch.record("recording.safetensors", metadata={"model": "waves"}):
    Model()()
