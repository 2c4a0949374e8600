"""The transformers class itself: the fallback for a model that no reader describes, and the oracle for the rest.

The packed runner puts many sequences in one row, with Kobento's attention over paged KV. In an attention-only model
nothing else mixes tokens, so nothing else needs to know where a sequence ends. The plain runner takes any other model.
"""
