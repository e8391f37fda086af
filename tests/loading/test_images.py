"""Image settings are read as the processor in `transformers` reads them."""

import io
import json
import shutil

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from baton.errors import SetupError
from baton.loading.images import read_pixels
from baton.loading.source import resolve
from baton.options import ModelOptions
from tests.support.images import PROCESSOR, noise

GEOMETRY = {"patch_size": 2, "merge_size": 2, "temporal_patch_size": 2}
OTHER = GEOMETRY | {"size": {"shortest_edge": 4, "longest_edge": 64}}


def settings(qwen_folder, tmp_path, files, **options):
    shutil.copy(qwen_folder / "config.json", tmp_path)
    for name, content in files.items():
        (tmp_path / f"{name}_config.json").write_text(json.dumps(content))
    return resolve(ModelOptions(model=str(tmp_path), **options), weights=False).images


@pytest.mark.parametrize(
    "files",
    [
        {"processor": {"image_processor": PROCESSOR}},
        {"processor": {"image_processor": PROCESSOR}, "preprocessor": OTHER},
        {"processor": {"processor_class": "Qwen3VLProcessor"}, "preprocessor": OTHER},
        {"preprocessor": GEOMETRY},
        {"preprocessor": PROCESSOR | {"min_pixels": 16, "max_pixels": 400}},
        {"preprocessor": PROCESSOR | {"min_pixels": None, "do_normalize": False}},
        {"preprocessor": PROCESSOR | {"resample": 2, "rescale_factor": 0.01}},
        {"preprocessor": PROCESSOR | {"do_rescale": False}},
    ],
)
def test_an_image_gets_the_size_and_the_values_that_transformers_gives(
    qwen_folder, tmp_path, files
):
    ours, image = settings(qwen_folder, tmp_path, files), noise(50, 31)
    image.save(file := io.BytesIO(), "PNG")
    pixels = (read_pixels(file.getvalue(), ours) / 255 - ours.mean) / ours.std
    theirs = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)([image], return_tensors="np")
    assert list(pixels.shape[:2]) == (2 * theirs["image_grid_thw"][0, 1:]).tolist()
    colours = theirs["pixel_values"].reshape(-1, 3, 2, 4)[:, :, 0].transpose(1, 0, 2).reshape(3, -1)
    np.testing.assert_allclose(np.sort(pixels.reshape(-1, 3).T), np.sort(colours), 1e-5, 1e-4)


@pytest.mark.parametrize("field", [{"do_resize": False}, {"patch_size": 14}, {"merge_size": 1}])
def test_settings_that_do_not_suit_the_tower_are_refused(qwen_folder, tmp_path, field):
    files = {"preprocessor": PROCESSOR | field}
    with pytest.raises(SetupError, match=f"{next(iter(field))}=.*--language-model-only"):
        settings(qwen_folder, tmp_path, files)
    assert settings(qwen_folder, tmp_path, files, language_model_only=True) is None
