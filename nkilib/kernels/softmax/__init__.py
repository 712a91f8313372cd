"""Attention proper: scores, masks, the online and the two-pass softmax, P V, and split-KV."""
