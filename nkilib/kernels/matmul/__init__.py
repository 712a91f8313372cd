"""Projections: weights in SBUF, products in PSUM, their epilogues, RoPE, and streaming from HBM."""
