"""Rewrites that keep the arithmetic and make ONNX Runtime's CPU provider faster.

Once the products are int8, the ops around them take up to half of the time. Each rewrite edits a
model and returns how many places it changed.
"""
