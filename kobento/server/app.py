"""This is the FastAPI app that the service mounts beside its API methods."""

from collections.abc import Iterator

import bentoml
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kobento.engine.errors import RequestError
from kobento.server.errors import error_response, validation_response
from kobento.server.routes import generation, legacy, models, pooling, tokens
from kobento.version import __version__

app = FastAPI(title="Kobento", version=__version__, openapi_url=None, strict_content_type=False)
_ROUTERS = [generation.router, pooling.router, tokens.router, models.router, legacy.router]
for router in _ROUTERS:
    app.include_router(router)


@app.exception_handler(RequestError)
async def _refused(request: Request, error: RequestError) -> Response:
    return error_response(request.scope["path"], error)


@app.exception_handler(RequestValidationError)
async def _malformed(request: Request, error: RequestValidationError) -> Response:
    return validation_response(request.scope["path"], error.errors())


@app.exception_handler(Exception)
async def _crashed(request: Request, _: Exception) -> Response:
    return error_response(request.scope["path"], RequestError("The request failed. The server's log says why."))


@app.get("/")
async def root(request: Request) -> Response:
    """Returns a summary of the server."""
    return JSONResponse(await legacy.describe_server(request.app.state.engine))


@app.get("/openapi.json", include_in_schema=False)
async def specification() -> Response:
    """Returns BentoML's OpenAPI document, which covers the API methods too, without its badges from other hosts."""
    from kobento.server.openapi.document import corrected  # its classes would add to every start

    content = corrected(bentoml.get_current_service().bento_service.openapi_spec.asdict())
    return JSONResponse(content | {"info": {"title": app.title, "version": app.version}})


@app.get("/docs", include_in_schema=False)
async def swagger() -> Response:
    """Returns the API's page. It uses BentoML's copy of Swagger UI, so that it needs no other host."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Kobento",
        swagger_js_url="static_content/swagger-ui-bundle.js",
        swagger_css_url="static_content/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )


def _paths() -> Iterator[str]:
    for router in (app.router, *_ROUTERS):
        yield from (route.path for route in router.routes if isinstance(route, Route))


PATHS = frozenset(_paths())
