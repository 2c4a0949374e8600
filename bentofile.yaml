service: kobento.service:Kobento
name: kobento
include:
  - /service.py
  - /constraints.txt
  - /models.yaml
  - /converters/
  - /demo/
  - /kobento/
  - /prepared/
  - /runners/
  - /wheels/
exclude:
  - __pycache__/
  - /kobento/service.py # a link
envs:
  - { name: BENTOML_DO_NOT_TRACK, value: "true" }
  - { name: GRADIO_ANALYTICS_ENABLED, value: "False" }
  - { name: UV_NO_CACHE, value: "1" } # keeps the installer's cache out of the image
python:
  lock_packages: false # a lock would pin torch's CUDA build, and record the index's address
