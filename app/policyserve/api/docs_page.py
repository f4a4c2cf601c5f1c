"""`/docs`: Swagger UI from this server, so that it works where there is no internet."""

from importlib.resources import files

from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, JSONResponse, Response

FILES = "/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css", "/docs/favicon.png"
_SCRIPT, _STYLE, _ICON = FILES


def docs_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/docs")
    async def page(request: Request) -> Response:
        root = request.scope["root_path"]
        return get_swagger_ui_html(
            title="policyserve",
            openapi_url=f"{root}/openapi.json",
            swagger_js_url=root + _SCRIPT,
            swagger_css_url=root + _STYLE,
            swagger_favicon_url=root + _ICON,
        )

    @router.get("/openapi.json")
    def document(request: Request) -> Response:
        """In a thread, since making it would hold every action for a good part of a second."""
        root = request.scope["root_path"]
        servers = {"servers": [{"url": root}]} if root else {}
        return JSONResponse(request.app.openapi() | servers)

    def add_file(path: str) -> None:
        name = path.removeprefix("/docs/")
        router.get(path)(lambda: FileResponse(f"{files('fastapi_offline')}/static/{name}"))

    for path in FILES:
        add_file(path)
    return router
