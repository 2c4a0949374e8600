"""Many sequences in one row through a transformers class, with Kobento's attention over paged KV.

In an attention-only model nothing else mixes tokens, so nothing else needs to know where a sequence ends.
"""
