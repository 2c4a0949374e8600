"""Checks a real reply against what the OpenAPI document says of it."""

import jsonschema


def assert_documented(specification, reply, path=None):
    """The reply's status, media type and JSON are all described, down to each key of its top level."""
    responses = specification["paths"][path or reply.url.path][reply.request.method.lower()]["responses"]
    status = str(reply.status_code)
    described = responses.get(status) or responses[f"{status[0]}XX"]
    if not reply.content.strip():
        return
    media_type = reply.headers["content-type"].partition(";")[0]
    schema = described["content"][media_type]["schema"]
    if media_type == "application/json":
        components = specification["components"]
        jsonschema.validate(reply.json(), schema | {"components": components, "unevaluatedProperties": False})
