service: kobento.service:Kobento
name: kobento
include:
  - /service.py
  - /models.yaml
  - /converters/
  - /demo/
  - /kobento/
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
  packages: # those of pyproject.toml; a test keeps the two lists equal
    - accelerate==1.16.0
    - bentoml==1.4.40
    - fastapi==0.168.4
    - filelock>=3.16
    - gradio==6.34.0
    - h5py==3.15.1
    - hdf5plugin==7.1.0
    - httpx>=0.28
    - huggingface_hub==2.8.0
    - jinja2>=3.1
    - llguidance==1.9.1
    - llvmlite==0.50.0
    - numba==0.68.1
    - numpy==2.4.6
    - peft==0.22.0
    - prometheus-client>=0.21
    - psutil>=6
    - pydantic==2.14.4
    - pydantic-settings==2.16.4
    - pyyaml>=6
    - rich>=14
    - safetensors==0.8.0
    - starlette==1.11.2
    - tokenizers==0.23.3
    - torch==2.13.0
    - tqdm>=4.66
    - transformers==5.27.1
    - typer==0.29.5
