"""These paths lead to the code and the files beside it: bentofile.yaml, constraints.txt, models.yaml and the demo."""

from pathlib import Path

PACKAGE = Path(__file__).parent
BUNDLE = PACKAGE / "_bundle" if (PACKAGE / "_bundle").is_dir() else PACKAGE.parent  # a wheel, or a checkout or Bento
PREPARED = BUNDLE / "prepared"  # what a build has worked out ahead, so that a start need not
