"""Attention, as two products with a softmax between them, one block of keys at a time.

In its job, A holds the queries and B the values; M counts the queries and K the keys.
"""
