"""The service class from an installed package: `bentoml serve kobento.service:Kobento`."""

from kobento import bundle

bundle.put_on_path()

from service import Kobento  # noqa: E402

__all__ = ["Kobento"]
