"""Prints what a result gives in Optimum, which needs an environment of its own."""

import json
import sys

import torch
from optimum import onnxruntime

kind, folder, feed = sys.argv[1:]
model = getattr(onnxruntime, kind).from_pretrained(folder)
tensors = {name: torch.tensor(values) for name, values in json.loads(feed).items()}
found = model.generate(**tensors, max_new_tokens=6) if model.can_generate() else model(**tensors)[0]
print(json.dumps(found.tolist()))
