"""`lowgemm bench models`: whole models, beside the runtimes that their users would pick.

cases                what is run, on which inputs, and how its error is scored
runtimes             the peers, each set up as its own documentation advises
ctranslate2_worker   one of them, in a process of its own
gguf_file            writes a model for another
"""
