"""The format of --keys-file. No error quotes the file, since any part of it may be a key."""

import hashlib
import re
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar

import msgspec
import yaml
from msgspec import Meta, Struct
from yaml.composer import Composer

from baton.errors import SetupError

VERSION = 1
MAX_BYTES = 2**20  # all that a Kubernetes Secret holds
MAX_DEPTH = 16
DEFAULT = "default"  # the tenant of --api-key's keys, and of everyone on a server without keys
MOST_PRIORITY = 2**63 - 1

Name = Annotated[str, Meta(pattern=r"^(?!\s)[^\x00-\x1f\x7f]{1,128}(?<!\s)\Z")]
Limit = Annotated[int, Meta(ge=1, le=2**53)]
Priority = Annotated[int, Meta(ge=-MOST_PRIORITY, le=MOST_PRIORITY)]

_HASHED = re.compile(r"sha256:([0-9a-f]{64})", re.IGNORECASE)
_SENDABLE = re.compile(r"[!-~]+")


class Tenant(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Name
    keys: tuple[str, ...]
    models: tuple[str, ...] | None = None  # None allows all
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    best_priority: Priority = 0
    max_concurrent_requests: Limit | None = None
    tokens_per_minute: Limit | None = None
    cache_group: Name | None = None

    def may_use(self, *names: str) -> bool:
        """Whether it may call a model that goes by these names."""
        return self.models is None or any(name in self.models for name in names)

    def salted(self, cache_salt: str) -> str:
        """The salt for its prompts. No `cache_salt` leads into another tenant's cache."""
        if self.cache_group:
            return f"\0group {self.cache_group}\0{cache_salt}"
        if self.name == DEFAULT and not cache_salt.startswith("\0"):
            return cache_salt  # what a router without tenants sends, so an upgrade keeps the cache
        return f"\0tenant {self.name}\0{cache_salt}"


class _File(Struct, forbid_unknown_fields=True):
    version: int
    tenants: tuple[Tenant, ...]


class _Loader(Composer, yaml.CSafeLoader):
    """Leaves every value as text, so that the key 0123 and the name `no` stay what they are.

    The C parser takes tabs, which JSON may have. The C composer would crash on deep nesting.
    """

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors: ClassVar[dict[str | None, Any]] = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map"))
    }

    def __init__(self, data: bytes) -> None:
        yaml.CSafeLoader.__init__(self, data)
        Composer.__init__(self)
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        """YAML lets the last of two settings win, and reads a forgotten value as none."""
        node, seen = super().compose_mapping_node(anchor), set()
        for name, value in node.value:
            line = name.start_mark.line + 1
            if str(name.value) in seen:
                raise ValueError(f"line {line}: this field is set twice. Is a `-` missing?")
            if value.value == "" and not value.style:
                raise ValueError(f"line {line}: this field has no value. Give one, or remove it")
            seen.add(str(name.value))
        return node


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def parse(data: bytes, path: str) -> tuple[tuple[Tenant, ...], dict[bytes, str]]:
    """The tenants, and their names by the digests of their keys."""
    try:
        tenants = _tenants(data)
        return tenants, _owners(tenants)
    except ValueError as error:
        raise SetupError(f"--keys-file {path}: {error}.") from None


def _tenants(data: bytes) -> tuple[Tenant, ...]:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES} bytes")
    try:
        fields = yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise ValueError(f"{place}this is not YAML. Indent with spaces, and quote keys") from None
    except yaml.YAMLError:
        raise ValueError("it is not text in UTF-8") from None
    if not isinstance(fields, dict) or "version" not in fields:
        raise ValueError(f"it must have `version: {VERSION}` and a list of `tenants`")
    if fields["version"] not in (f"{VERSION}", f"{VERSION}.0"):
        raise ValueError(f"this router reads only `version: {VERSION}`")
    try:
        return msgspec.convert(fields, _File, strict=False).tenants
    except msgspec.ValidationError as error:
        raise ValueError(_explain(str(error))) from None


def _explain(error: str) -> str:
    problem, _, place = error.replace("`", "").partition(" - at $")
    if unknown := re.match(r"Object contains unknown field (.*)", problem, re.DOTALL):
        known = (Tenant if place else _File).__struct_fields__
        meant = get_close_matches(unknown[1].lower(), known, 1)
        problem = f"a field is unknown. The fields are {', '.join(known)}"
        problem += f". Was {meant[0]} meant?" if meant else ""
    elif "matching regex" in problem:
        problem = "a name has 1 to 128 printable characters, and no space at either end"
    elif "Expected array" in problem:
        problem = "write a list, such as [a, b]"
    elif problem.startswith(("Expected int", "Expected float")) and "got str" in problem:
        problem = "write a number, in digits only"
    return f"{place.lstrip('.')}: {problem}" if place else problem


def _owners(tenants: tuple[Tenant, ...]) -> dict[bytes, str]:
    owners: dict[bytes, str] = {}
    names: set[str] = set()
    for tenant in tenants:
        if tenant.name in names:
            raise ValueError(f"two tenants are named {tenant.name}")
        names.add(tenant.name)
        for number, key in enumerate(map(str.strip, tenant.keys), 1):
            which = f"key {number} of {tenant.name}"
            if hashed := _HASHED.fullmatch(key):
                found = bytes.fromhex(hashed[1])
            elif key.lower().startswith("sha256:"):
                raise ValueError(f"{which} must have 64 hexadecimal digits after sha256:")
            elif _SENDABLE.fullmatch(key):
                found = digest(key.encode())
            else:
                raise ValueError(f"{which} must be ASCII without spaces, and not empty")
            if found == digest(b""):
                raise ValueError(f"{which} is the hash of an empty key")
            if owners.setdefault(found, tenant.name) != tenant.name:
                raise ValueError(f"{which} is also a key of {owners[found]}")
    return owners
