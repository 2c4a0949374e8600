"""Where the bundle is. A wheel carries it as data, so that names such as `runners` stay out of site-packages."""

import sys
from pathlib import Path

_PACKAGE = Path(__file__).parent
BUNDLE = _PACKAGE / "_bundle" if (_PACKAGE / "_bundle").is_dir() else _PACKAGE.parent


def put_on_path() -> None:
    if str(BUNDLE) not in sys.path:
        sys.path.insert(0, str(BUNDLE))
