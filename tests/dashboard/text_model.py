"""A classifier of two classes, with tables of tokens and positions, and reviews for it."""

import numpy as np
import onnx
import onnx.parser

from tests.data.helpers import WORDS

REVIEWS = "text,label\ngood film,1\nbad film,0\nvery good,1\nvery bad,0\n"
COUNTED = "shape = Shape(input_ids) n = Gather(shape, one) at = Range(zero, n, one)"


def write_text_model(path, *, positions=8, counting=COUNTED):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
        g (int64[batch, length] input_ids) => (float[batch, 2] logits)
        <int64 zero = {{0}}, int64 one = {{1}}> {{
            {counting}
            words = Gather(word_table, input_ids)
            places = Gather(place_table, at)
            both = Add(words, places)
            logits = ReduceMean<axes=[1], keepdims=0>(both)
        }}""")
    for name, rows in (("word_table", len(WORDS)), ("place_table", positions)):
        table = np.linspace(-1, 1, 2 * rows, dtype=np.float32).reshape(rows, 2)
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, name))
    onnx.save(model, path)
    return path
