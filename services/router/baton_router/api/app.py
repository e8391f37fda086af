"""The HTTP application."""

from fastapi import FastAPI

from baton.models.source import ModelSource
from baton_router.api.options import ApiOptions
from baton_router.generation import Backend


def create_app(source: ModelSource, options: ApiOptions, backend: Backend) -> FastAPI:
    return FastAPI(title="Baton")
