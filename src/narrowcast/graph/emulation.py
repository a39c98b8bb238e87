"""Make half precision round on a CPU as it does on a GPU.

The CPU provider would run fp16 nodes in fp32 and drop the casts between them, which hides
overflow. Explicit casts around an fp32 node are kept, so every half tensor is truly rounded.
This models storage: a kernel's accumulation stays fp32, as it mostly does on a GPU.
"""

from collections.abc import Iterable
from functools import partial

import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.types import tensor_type

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def emulate_halves(editor: Editor, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None and tensor_type(value) in HALVES:
                widen = partial(editor.cast, value, ir.DataType.FLOAT)
                node.replace_input_with(index, editor.derive(value, "widened", widen))
        for value in node.outputs:
            if (dtype := tensor_type(value)) is not None and dtype in HALVES:
                editor.insert_after(value, partial(editor.cast, dtype=dtype))
                value.type = ir.TensorType(ir.DataType.FLOAT)
