"""The `torch.compile` back end. It reads Dynamo's graph as it is, which costs no further tracing.

partition    cuts it into stretches that we can run, with torch's operators between them
translator   turns a stretch's nodes into a graph of ours
pointwise, products, reductions, moving
             have a function for each operator
stretch      runs one
"""
