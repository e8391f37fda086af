"""Finds a model's files, on the Hub or in a folder, and reads what they say about it.

It loads no tensors and imports no torch, so the router and the launcher use it too.
"""

import json
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from baton.errors import SetupError
from baton.loading.architectures import architecture_of
from baton.loading.images import ImageSettings
from baton.loading.overrides import override
from baton.loading.schemes import Scheme, check_pages, read_scheme, scheme_on_load
from baton.loading.vocabulary import TIKTOKEN, read_tiktoken
from baton.options import ModelOptions

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", TIKTOKEN]
_SAMPLE_BYTES = 4096
_DEFAULTS = {  # as in `transformers`
    "BambaForCausalLM": {"max_position_embeddings": 262144},
    "KimiLinearForCausalLM": {"model_max_length": 1048576},
}
SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelSource:
    options: ModelOptions
    folder: Path
    architecture: str  # a key of FAMILIES
    config: dict[str, Any]
    text_config: dict[str, Any]  # the language model's part of `config`, which may be all of it
    vocab_size: int
    max_model_len: int
    eos_tokens: tuple[int, ...]
    sampling_defaults: dict[str, Any]  # under the names of Sampling's fields
    weight_files: tuple[Path, ...]
    dummy: bool
    revision: str  # a Hub commit or a hash of a folder's files; --hf-overrides changes either
    images: ImageSettings | None = None  # None if it is served for text only
    scheme: Scheme | None = None  # how the checkpoint is quantized

    @property
    def rounding(self) -> Scheme | None:
        """How its plain matrices are quantized as they load."""
        return scheme_on_load(self.options.model, self.scheme, self.options.quantization)


def resolve(options: ModelOptions, *, weights: bool) -> ModelSource:
    """Everything that can be refused is refused before the weights are downloaded."""
    local = is_folder(options.model)
    if local:
        folder = Path(options.model).expanduser().resolve()
    else:
        folder = download(options.model, options.revision, _SMALL_FILES)
    config = read_json(folder / "config.json")
    if (folder / "adapter_config.json").is_file():
        if not config:
            raise SetupError(
                f"{options.model} is a LoRA adapter: serve its base model, with --enable-lora "
                f"--lora-modules NAME={options.model}."
            )
        log.warning("%s also holds a LoRA adapter, which is not applied", options.model)
    if not config:
        raise SetupError(f"{options.model} has no config.json: give a Hugging Face checkpoint.")
    saved, config = config, override(config, options.hf_overrides)
    text_config = config.get("text_config") or config
    architecture = architecture_of(options.model, config)
    modelopt = read_json(folder / "hf_quant_config.json")
    scheme = read_scheme(options.model, [config, text_config], modelopt)
    scheme_on_load(options.model, scheme, options.quantization)
    check_pages(options.model, scheme, options.kv_cache_dtype)
    text_config = _DEFAULTS.get(architecture, {}) | text_config
    max_model_len = _max_model_len(options, text_config)
    sees = config.get("vision_config") and not options.language_model_only
    images = _image_settings(folder, config) if sees else None

    dummy = options.load_format == "dummy"
    files = [] if dummy else _weight_files(folder)
    if weights and not dummy:
        files = _fetch_weights(options.model, folder, local)
    revision = _hash_folder(config, files) if local else folder.name
    if not local and config != saved:
        revision += "-" + _hash_folder(config, [])[:8]
    generation = read_json(folder / "generation_config.json")
    return ModelSource(
        options=options,
        folder=folder,
        architecture=architecture,
        config=config,
        text_config=text_config,
        vocab_size=_size(options.model, text_config, "vocab_size"),
        max_model_len=max_model_len,
        eos_tokens=_eos_tokens(folder, [generation, config, text_config]),
        sampling_defaults=sampling_defaults(generation),
        weight_files=tuple(files) if weights else (),
        dummy=dummy,
        revision=f"dummy-{revision}" if dummy else revision,
        images=images,
        scheme=scheme,
    )


def is_folder(model: str) -> bool:
    """Whether `model` names a folder and not a Hub id."""
    path = Path(model).expanduser()
    if path.is_dir():
        return True
    if path.is_file():
        raise SetupError(f"{model} is a file: give the folder that holds config.json.")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise SetupError(f"There is no folder {model}: give a model's folder or its Hub id.")
    return False


def download(model: str, revision: str | None, names: list[str], progress: bool = False) -> Path:
    """The snapshot's folder, which is named after its commit. Offline, the cached one."""
    # Imported here because it takes a third of a second, which a folder need not pay.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    bars = ExitStack()

    class Bar(tqdm):
        """The library leaves its bars open, and they would garble the lines that follow."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs |= {"leave": False} if progress else {"disable": True}
            super().__init__(*args, **kwargs)
            bars.callback(self.close)

    try:
        with bars:
            folder = snapshot_download(
                model, revision=revision, allow_patterns=names, tqdm_class=Bar
            )
        return Path(folder)
    except errors.GatedRepoError:
        problem = "is gated: accept its licence on the Hub, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the Hub: check the name, or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}: check --revision"
    except errors.LocalEntryNotFoundError as error:
        problem = (
            "is not a folder, is not in the download cache, and the Hub did not serve it "
            f"({_first_line(error.__cause__ or error)}): check the name and the network"
        )
    except Exception as error:
        # A full disk, a read-only cache, or an error of whichever HTTP client the library uses.
        problem = (
            f"could not be downloaded ({_first_line(error)}): check the network, "
            "and that HF_HOME is writable and has room"
        )
    raise SetupError(f"{model} {problem}.")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def read_json(path: Path) -> dict[str, Any]:
    """A missing file reads as empty."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from None
    if not isinstance(content, dict):
        raise SetupError(f"Cannot read {path}: it does not hold a JSON object.")
    return content


def _image_settings(folder: Path, config: dict[str, Any]) -> ImageSettings:
    """From where `transformers` looks, in its order."""
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return ImageSettings.read(config, nested or read_json(folder / "preprocessor_config.json"))


def _size(model: str, text_config: dict[str, Any], name: str) -> int:
    size = text_config.get(name)
    if not isinstance(size, int) or size < 1:
        raise SetupError(f"The config.json of {model} needs a positive {name}.")
    return size


def _max_model_len(options: ModelOptions, text_config: dict[str, Any]) -> int:
    usual, kimis = "max_position_embeddings", "model_max_length"
    name = kimis if kimis in text_config and usual not in text_config else usual
    limit = _size(options.model, text_config, name)
    rope = text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        # Model cards say to add YaRN to a config and to leave its length as it is.
        original = rope.get("original_max_position_embeddings", limit)
        limit = max(limit, int(original * (rope.get("factor") or 1)))
    if options.max_model_len is not None and options.max_model_len > limit:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is over the {limit} positions "
            f"of {options.model}: lower it."
        )
    return options.max_model_len or limit


def _weight_files(folder: Path) -> list[Path]:
    """By the index and not by pattern: some repositories hold a second copy in another layout.

    As in `transformers`, a single file wins over an index, which an earlier save may have left.
    """
    shards = set(read_json(folder / _INDEX).get("weight_map", {}).values())
    if not shards or (_WEIGHTS not in shards and (folder / _WEIGHTS).is_file()):
        shards = {_WEIGHTS}
    return [folder / name for name in sorted(shards)]


def _fetch_weights(model: str, folder: Path, local: bool) -> list[Path]:
    if not local and not all(file.is_file() for file in _weight_files(folder)):
        log.info("Downloading the weights of %s", model)
        download(model, folder.name, [_WEIGHTS], progress=True)
        if names := [str(f.relative_to(folder)) for f in _weight_files(folder) if not f.is_file()]:
            download(model, folder.name, names, progress=True)
    files = _weight_files(folder)
    if missing := [file.name for file in files if not file.is_file()]:
        raise SetupError(
            f"{model} has no {missing[0]}: Baton needs safetensors weights, "
            "or --load-format dummy for random ones."
        )
    return files


def _hash_folder(config: dict[str, Any], files: list[Path]) -> str:
    """Samples every tensor, so a fine-tune of a few layers differs, but a resharded copy not."""
    samples: dict[str, bytes] = {}
    for file in files:
        if file.is_file():
            samples |= _sample_tensors(file)
    digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
    for name in sorted(samples):
        digest.update(name.encode() + samples[name])
    return digest.hexdigest()


def _sample_tensors(path: Path) -> dict[str, bytes]:
    samples = {}
    try:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            data_start = 8 + int.from_bytes(file.read(8), "little")
            if data_start > size:
                raise ValueError("it is not a safetensors file")
            header = json.loads(file.read(data_start - 8))
            header.pop("__metadata__", None)
            for name, tensor in header.items():
                start, end = tensor["data_offsets"]
                if data_start + end > size:
                    raise ValueError("it is cut short")
                length = min(_SAMPLE_BYTES, end - start)
                file.seek(data_start + (start + end - length) // 2)
                samples[name] = file.read(length)
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(f"Cannot read {path} ({error}): download it again.") from None
    return samples


def _eos_tokens(folder: Path, configs: list[dict[str, Any]]) -> tuple[int, ...]:
    tokens: list[int] = []
    for config in configs:
        named = config.get("eos_token_id")
        tokens += [named] if isinstance(named, int) else named or []
    # Qwen3.5's configs name only the end of a document. The end of a turn is the tokenizer's.
    return tuple(dict.fromkeys(tokens + _tokenizer_eos(folder)))


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def _tokenizer_eos(folder: Path) -> list[int]:
    text = read_json(folder / "tokenizer_config.json").get("eos_token")
    if isinstance(text, dict):
        text = text.get("content")
    if tiktoken := read_tiktoken(folder):
        return [id for id, token in tiktoken.controls.items() if token.content == text]
    path = folder / "tokenizer.json"
    if text is None or not path.is_file():
        return []
    try:
        added = msgspec.json.decode(path.read_bytes(), type=_Tokenizer).added_tokens
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from None
    return [token.id for token in added if token.content == text]


def sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        ours: generation[theirs]
        for theirs, ours in SAMPLING_FIELDS.items()
        if generation.get(theirs) is not None
    }
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
