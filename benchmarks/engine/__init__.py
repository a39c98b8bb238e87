"""Benchmarks of the search. No library that they load reports its usage."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF do without it if its import fails
