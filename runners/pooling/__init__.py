"""Models that answer with a vector or a score for each text: embedding models, rerankers and classifiers."""
