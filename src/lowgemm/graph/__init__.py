"""Graphs of products, convolutions, attention and formulas, which run in one native call.

    views, expressions, steps   what a graph is made of
    recipes                     norms, pooling and layers, as steps
    passes                      rewrite it, each in one way
    lowering                    turns each step into a job
    runner                      assembles those into a program, and runs it

Nothing here knows of torch.
"""
