"""Narrowcast beside other quantizers, on real models."""
