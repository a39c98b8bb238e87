"""A small builder for test models and their seeded inputs."""

import zlib

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 128
F16, F32 = TensorProto.FLOAT16, TensorProto.FLOAT
I32, I64, BOOL = TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
ML, MS = "ai.onnx.ml", "com.microsoft"
ROWS = ["batch", WIDTH]


class Net:
    """A graph under construction, plus a sampler for each of its inputs."""

    def __init__(self, rng, scope=""):
        self.rng, self.scope = rng, scope
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], [], []
        self.samplers, self.functions, self.value_info = {}, [], []
        self.opsets, self.ir_version, self.external_data = {"": 17}, 8, False

    def normal(self, *shape, scale=1.0):
        return (scale * self.rng.standard_normal(shape)).astype(np.float32)

    def input(self, name, dtype, shape, sampler=None):
        """Declare an input; `sampler` maps the sample number to the value fed."""
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        if sampler:
            self.samplers[name] = sampler
        return name

    def rows(self, name="x", scale=1.0):
        """A [batch, WIDTH] float input whose batch size cycles from 1 to 4."""
        return self.input(name, F32, ROWS, lambda i: self.normal(1 + i % 4, WIDTH, scale=scale))

    def image(self, channels=16, size=8, batch="batch"):
        shape = [channels, size, size]
        return self.input("image", F32, [batch, *shape], lambda i: self.normal(1, *shape))

    def output(self, name, shape=ROWS, dtype=F32):
        self.outputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def const(self, value, dtype=np.float32):
        name = f"{self.scope}const{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, value):
        return self.const(value, np.int64)

    def weight(self, *shape, fan_in=None, dtype=np.float32):
        return self.const(self.normal(*shape, scale=(fan_in or shape[0]) ** -0.5), dtype)

    def bias(self, *shape, dtype=np.float32):
        return self.const(self.normal(*shape, scale=0.1), dtype)

    def op(self, op_type, *inputs, out=None, **attributes):
        """Append a node; `out` is an output name, a list of names, or None for a fresh one."""
        name = f"{self.scope}{op_type}{len(self.nodes)}"
        out = out or f"{name}_out"
        outputs = out if isinstance(out, list) else [out]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return out

    def dense(self, x, n_in=WIDTH, n_out=WIDTH, out=None):
        product = self.op("MatMul", x, self.weight(n_in, n_out))
        return self.op("Add", product, self.bias(n_out), out=out)

    def hidden(self, x):
        return self.op("Relu", self.dense(x))

    def conv(self, x, c_in=16, c_out=WIDTH, k=3, out=None):
        weight = self.weight(c_out, c_in, k, k, fan_in=c_in * k * k)
        layout = {"kernel_shape": [k, k], "pads": [k // 2] * 4}
        return self.op("Conv", x, weight, self.bias(c_out), out=out, **layout)

    def child(self, scope):
        return Net(self.rng, f"{scope}_")

    def graph(self):
        parts = self.nodes, f"{self.scope}graph", self.inputs, self.outputs, self.initializers
        return helper.make_graph(*parts, value_info=self.value_info)

    def model(self):
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        return helper.make_model(
            self.graph(), opset_imports=opsets, ir_version=self.ir_version, functions=self.functions
        )


def build_case(build, folder, *, samples=24, seed=None):
    """Write `model.onnx` and a folder `data` of complete feeds, and return both paths."""
    net = Net(np.random.default_rng(zlib.crc32(build.__name__.encode()) if seed is None else seed))
    build(net)
    path, data = folder / "model.onnx", folder / "data"
    data.mkdir(parents=True)
    onnx.save(net.model(), path, save_as_external_data=net.external_data, location="weights.data")
    onnx.checker.check_model(path, full_check=True)
    for index in range(samples):
        entries = {}
        for name, sampler in net.samplers.items():
            if isinstance(value := sampler(index), list):
                entries |= {f"{name}.{k}": item for k, item in enumerate(value)}
            else:
                entries[name] = value
        np.savez(data / f"{index:03}.npz", **entries)
    return path, data
