"""Where the files beside the code are: bentofile.yaml, constraints.txt, the shipped models.yaml and the demo."""

from pathlib import Path

PACKAGE = Path(__file__).parent
BUNDLE = PACKAGE / "_bundle" if (PACKAGE / "_bundle").is_dir() else PACKAGE.parent  # a wheel, or a checkout or Bento
