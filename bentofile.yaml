service: service:Kobento
name: kobento
include:
  - /service.py
  - /settings.py
  - /models.yaml
  - /api/
  - /converters/
  - /demo/
  - /engine/
  - /kobento/
  - /runners/
exclude:
  - __pycache__/
