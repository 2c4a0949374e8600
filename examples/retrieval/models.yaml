# kobento serve --config examples/retrieval/models.yaml
models:
  - name: embedder
    source: sentence-transformers/all-MiniLM-L6-v2
  - name: reranker
    source: cross-encoder/ms-marco-MiniLM-L6-v2
  - name: writer
    source: HuggingFaceTB/SmolLM2-360M-Instruct
