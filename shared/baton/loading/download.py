"""Puts a check between a model's config and the download of its weights."""

from collections.abc import Callable

from baton.loading.source import ModelSource, is_folder, resolve
from baton.options import ModelOptions


def resolve_checked(options: ModelOptions, check: Callable[[ModelSource], object]) -> ModelSource:
    """`check` may raise to refuse the model. It is called only if no weights are here yet."""
    if options.load_format != "dummy" and not is_folder(options.model):
        source = resolve(options, weights=False)
        if not any(source.folder.glob("*.safetensors")):
            check(source)
    return resolve(options, weights=True)
