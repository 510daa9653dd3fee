"""A checkpoint's JSON files, against what transformers and timm make of them."""

import inspect
import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import kdjax
from kdjax import KdjaxError
from kdjax.config.schema import TeacherConfig
from kdjax.formats import hub, model_folder
from kdjax.formats.mapped import map_tensors
from kdjax.formats.pretrained import prepare_predictor
from kdjax.formats.saved_tensors import read_tensors
from kdjax.models.families.config_fields import ConfigFields
from kdjax.models.families.conversion import convert_config, convert_transformers, is_inert_field
from kdjax.teachers.libraries import load_module, load_text_module
from tests import helpers
from tests.formats import test_transformers as images
from tests.formats.test_lora import TOKEN_IDS, update_json
from tests.language import tiny as language
from tests.text import tiny as text

TEXT_TYPES = ["bert", "distilbert", "roberta", "xlm-roberta", "gpt2", "llama", "qwen2"]
IMAGE_TYPES = ["vit", "deit", "dinov2", "convnext", "resnet"]
TEXTS = text.reviews(4)[0]


def get_default_config(model_type):
    return json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))


def write_files(directory, **contents):
    for name, content in contents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return hub.find(str(directory))


@pytest.mark.parametrize("model_type", TEXT_TYPES + IMAGE_TYPES)
def test_every_field_that_transformers_reads_is_considered(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    source = inspect.getsource(inspect.getmodule(transformers.MODEL_MAPPING[type(config)]))
    accesses = re.findall(r'\bconfig\.(\w+)|attr\((?:self\.)?config, "(\w+)"', source)
    names = {*get_default_config(model_type), *config.attribute_map, *map("".join, accesses)}
    fields = ConfigFields({"model_type": model_type})
    convert_transformers(fields)
    assert {name for name in names - fields.considered_names if not is_inert_field(name)} == set()


@pytest.mark.parametrize("model_type", TEXT_TYPES + IMAGE_TYPES)
def test_omitted_fields_take_the_defaults_of_transformers(model_type):
    (name, options), (expected_name, expected_options) = (
        convert_config(config, "transformers").architecture
        for config in ({"model_type": model_type}, get_default_config(model_type))
    )
    if name == "decoder":  # these are derived if they are omitted
        options["key_heads"] = options["key_heads"] or expected_options["key_heads"]
        options["head_size"] = options["head_size"] or expected_options["head_size"]
    assert (name, options) == (expected_name, expected_options)


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [
        ("llama", {"is_causal": False}),
        ("gpt2", {"is_causal": None}),
        ("bert", {"is_causal": True}),
        ("vit", {"is_causal": True}),
        ("vit", {"head_dim": 8}),
        ("vit", {"image_size": [32, 64]}),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}),
        ("roberta", {"quantization_config": {"quant_method": "fp8"}}),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}),
        ("convnext", {"num_stages": 3}),
        ("resnet", {"downsample_in_bottleneck": True}),
    ],
)
def test_a_field_that_is_not_implemented_is_named(model_type, setting):
    conversion = convert_config(get_default_config(model_type) | setting, "transformers")
    assert conversion.architecture is None
    assert conversion.unsupported_setting.startswith(f"{next(iter(setting))}=")


def test_an_unknown_field_is_accepted_only_from_an_audited_release():
    config = get_default_config("llama") | {"logit_scale": 2}
    audited = convert_config(config | {"transformers_version": "4.40.0"}, "transformers")
    assert audited.architecture and audited.unused_fields == ("logit_scale",)
    later = convert_config(config | {"transformers_version": "99.0.0"}, "transformers")
    assert (later.architecture, later.unsupported_setting) == (None, "logit_scale=2")


def test_errors_name_the_unsupported_field(tmp_path):
    language.saved(tmp_path / "llama", is_causal=False)
    with pytest.raises(KdjaxError, match="is_causal=false"):
        language.dataset(tmp_path / "llama", tmp_path / "data", ["ba"])
    text.saved(tmp_path / "bert", hidden_act="silu")
    with pytest.raises(KdjaxError, match='hidden_act="silu"'):
        text.opened(tmp_path / "bert", TEXTS)


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ("gpt2", {"num_attention_heads": 2}),
        ("llama", {"original_max_position_embeddings": 8}),
        ("llama", {"transformers_weights": "other.safetensors"}),
    ],
)
def test_a_field_that_overrides_another_is_honoured(layout, setting, tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"rope_theta": 500.0, "original_max_position_embeddings": 64}
    settings = {"rope_parameters": rope} if layout == "llama" else {}
    language.saved(tmp_path / "other", layout, seed=1, **settings)
    language.saved(directory := tmp_path / "model", layout, **settings)
    (tmp_path / "other/model.safetensors").rename(directory / "other.safetensors")
    update_json(directory / "config.json", **setting)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    dataset = language.dataset(directory, tmp_path / "data", language.texts(3))
    expected = model(torch.tensor(TOKEN_IDS)).logits.detach()
    np.testing.assert_allclose(language.opened(directory, dataset)(TOKEN_IDS), expected, atol=1e-4)


def test_sharded_pytorch_weights_load(tmp_path):
    state_dict = text.saved(tmp_path).state_dict()
    expected = text.opened(tmp_path, TEXTS)(TEXTS)
    (tmp_path / "model.safetensors").unlink()
    weight_map = {key: f"pytorch_model-{index % 3}.bin" for index, key in enumerate(state_dict)}
    for filename in set(weight_map.values()):
        shard = {key: tensor for key, tensor in state_dict.items() if weight_map[key] == filename}
        torch.save(shard, tmp_path / filename)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    np.testing.assert_array_equal(text.opened(tmp_path, TEXTS)(TEXTS), expected)


@pytest.mark.parametrize("model_type", [*IMAGE_TYPES, "efficientnet", "poolformer"])
def test_any_omitted_processor_keys_take_the_defaults_of_transformers(model_type, tmp_path):
    size = {"shortest_edge": 24} if model_type in ("convnext", "resnet") else {"height": 24}
    size = size if "shortest_edge" in size else size | {"width": 24}
    choices = {
        "size": size,
        "crop_size": 16,
        "resample": 2,
        "image_mean": [0.1, 0.2, 0.3],
        "image_std": [0.3, 0.4, 0.5],
        "do_normalize": False,
        "do_rescale": False,
        "rescale_factor": 0.01,
    }
    colour, random = np.array([10, 120, 250]), np.random.default_rng(0)
    image = Image.new("RGB", (40, 40), tuple(colour.tolist()))
    for probability in 0, 0.3, 0.5, 0.5, 0.7:
        saved = {key: value for key, value in choices.items() if random.random() < probability}
        repository = write_files(
            tmp_path, config={"model_type": model_type}, preprocessor_config=saved
        )
        processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
        expected = processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
        actual = repository.preprocessing
        assert actual["shape"] == expected.shape, saved
        assert (actual["interpolation"] == "bicubic") == (processor.resample == 3), saved
        pixel = (colour / 255 - actual["mean"]) / actual["std"]
        centre = expected[len(expected) // 2, len(expected) // 2]
        np.testing.assert_allclose(pixel, centre, rtol=1e-4, atol=1e-4, err_msg=str(saved))


def test_an_image_processor_nested_in_processor_config_takes_precedence(tmp_path):
    repository = write_files(
        tmp_path,
        config={"model_type": "vit"},
        preprocessor_config={"size": 8},
        processor_config={"image_processor": {"size": 16}},
    )
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path).size["height"]
    assert repository.preprocessing["shape"] == (expected, expected, 3) == (16, 16, 3)


TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


def save_timm_model(directory, name, label_names=None, **model_args):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **model_args).eval()
    config = {"label_names": label_names} if label_names else {}
    timm.models._hub.save_for_hf(model, directory, config, safe_serialization=True)
    return model


@pytest.mark.parametrize(
    ("name", "model_args"),
    [
        ("resnet18", {"in_chans": 1}),
        ("mobilenetv3_small_050", {"drop_rate": 0.2}),
        ("vit_tiny_patch16_224", TINY_VIT | {"mlp_ratio": 2.5}),
        ("deit_tiny_distilled_patch16_224", TINY_VIT),
    ],
)
def test_a_model_that_timm_saved_loads_natively(name, model_args, tmp_path):
    model = save_timm_model(tmp_path, name, **model_args)
    pixels, labels = helpers.images(10, (32, 32, model_args.get("in_chans", 3))), np.arange(10)
    arrays = {"x_train": pixels, "y_train": labels, "x_test": ~pixels, "y_test": labels}
    section = TeacherConfig(weights=tmp_path, input_size=32)
    predictor = prepare_predictor(section, helpers.dataset(arrays), 0, False)
    reloaded = timm.create_model(f"local-dir:{tmp_path}")
    data_config = timm.data.resolve_model_data_config(reloaded)
    inputs = images.standardised(pixels, data_config["mean"], data_config["std"])
    np.testing.assert_allclose(predictor(pixels), model(inputs).detach(), atol=1e-4)
    channel_count, *size = data_config["input_size"]
    assert hub.find(str(tmp_path)).preprocessing["shape"] == (*size, channel_count)


@pytest.mark.parametrize("name", ["convnext_tiny", "efficientnet_b0", "mobilenetv2_100"])
def test_the_config_that_timm_saves_is_of_a_built_in_model(name, tmp_path):
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=10)
    timm.models._hub.save_config_for_hf(model, tmp_path / "config.json")
    assert hub.find(str(tmp_path)).architecture[0] == name


@pytest.mark.parametrize("argument", [{"global_pool": "avg"}, {"act_layer": "relu"}])
def test_other_timm_arguments_are_left_to_timm(argument, tmp_path):
    model = save_timm_model(
        tmp_path, "vit_tiny_patch16_224", {2: "cat", 0: "dog"}, **TINY_VIT | argument
    )
    repository = hub.find(str(tmp_path))
    assert repository.conversion.unsupported_setting.startswith(f"{next(iter(argument))}=")
    assert repository.output_names == ("dog", "1", "cat", *"3456789")
    inputs = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(load_module(repository).eval()(inputs), model(inputs))


def test_image_models_load_without_pytorch_timm_or_transformers(tmp_path):
    images.saved(tmp_path / "vit", "ViTForImageClassification", **images.SMALL)
    save_timm_model(tmp_path / "timm", "vit_tiny_patch16_224", **TINY_VIT)
    script = """
import sys
sys.modules.update(torch=None, timm=None, transformers=None)
import numpy as np
from kdjax.config.schema import TeacherConfig
from kdjax.formats.pretrained import prepare_predictor
from tests import helpers
x, y = helpers.images(10), np.arange(10)
dataset = helpers.dataset({"x_train": x, "y_train": y, "x_test": ~x, "y_test": y})
for weights in sys.argv[1:]:
    prepare_predictor(TeacherConfig(weights=weights), dataset, 0, False)
"""
    command = [sys.executable, "-c", script, tmp_path / "vit", tmp_path / "timm"]
    process = subprocess.run(command, cwd=helpers.ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"model_type": "llama", "head_dim": 2**30}, "head_dim="),
        ({"model_type": "gpt2", "vocab_size": 10**9}, "vocab_size="),
        ({"model_type": "swin", "depths": [2, 10**7]}, "depths="),
        ({"model_type": "electra", "num_labels": 10**9}, "num_labels="),
        ({"model_type": "clip", "vision_config": {"image_size": 10**6}}, "image_size="),
        (
            {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 1e9, 8]}},
            "input_size=",
        ),
        ([], "does not hold a JSON object"),
    ],
)
def test_an_absurd_size_in_config_json_is_refused(config, message, tmp_path):
    with pytest.raises(KdjaxError, match=message):
        _ = write_files(tmp_path, config=config).architecture


@pytest.mark.parametrize("size", [10**6, {"height": 8, "width": 10**6}, {"shortest_edge": 10**6}])
def test_an_absurd_image_size_is_refused(size, tmp_path):
    repository = write_files(
        tmp_path, config={"model_type": "resnet"}, preprocessor_config={"size": size}
    )
    with pytest.raises(KdjaxError, match="=1000000, over the limit of 4,096"):
        _ = repository.preprocessing


def test_a_config_far_larger_than_its_weights_is_refused_before_allocation(tmp_path, monkeypatch):
    text.saved(tmp_path / "bert", "BertForMaskedLM")
    update_json(tmp_path / "bert/config.json", intermediate_size=2**20)
    with monkeypatch.context() as patch:
        patch.setattr(np.random, "default_rng", None)  # which initial weights are drawn from
        with pytest.raises(KdjaxError, match="wrong shape"):
            text.opened(tmp_path / "bert", TEXTS, trains=True)
    update_json(tmp_path / "bert/config.json", num_hidden_layers=1000)
    with pytest.raises(KdjaxError, match="depth=1000"):
        text.opened(tmp_path / "bert", TEXTS, trains=True)

    text.saved(tmp_path / "electra", "ElectraModel")
    update_json(tmp_path / "electra/config.json", intermediate_size=2**20)
    with pytest.raises(KdjaxError, match=r"declares [\d,]+ parameters"):
        load_text_module(hub.find(str(tmp_path / "electra")), None)

    save_timm_model(tmp_path / "timm", "vit_tiny_patch16_224", **TINY_VIT)
    model_args = TINY_VIT | {"embed_dim": 2**11, "act_layer": "relu"}
    update_json(tmp_path / "timm/config.json", model_args=model_args)
    with pytest.raises(KdjaxError, match=r"declares [\d,]+ parameters"):
        load_module(hub.find(str(tmp_path / "timm")))


def test_a_model_that_transformers_runs_needs_its_tokenizer(tmp_path):
    text.saved(tmp_path, "ElectraForSequenceClassification")
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(KdjaxError, match="no tokenizer files"):
        load_text_module(hub.find(str(tmp_path)), None)


@pytest.mark.parametrize(
    ("model_name", "options", "shape", "message"),
    [
        ("vit", {"depth": 10**6, "patch": 4}, [8, 8, 3], "depth"),
        ("vit", {"width": 3 * 2**20, "patch": 4}, [8, 8, 3], "limit of .* parameters"),
        ("vit", {"patch": 1}, [4096, 4096, 3], "patches, over the limit"),
        ("resnet8", {}, [2**24, 1, 3], "pixels a side"),
    ],
)
def test_an_absurd_size_in_model_json_is_refused(model_name, options, shape, message, tmp_path):
    model_folder.save(helpers.predictor("mlp", hidden=[]), tmp_path)
    preprocessing = json.loads((tmp_path / "model.json").read_text())["preprocessing"]
    preprocessing["shape"] = shape
    update_json(
        tmp_path / "model.json", model=model_name, options=options, preprocessing=preprocessing
    )
    with pytest.raises(KdjaxError, match=message):
        kdjax.load(tmp_path)


@pytest.mark.parametrize(
    ("shape", "byte_count"), [([10**12], 4), ([10**12], 4 * 10**12), ([0, 2**62, 2], 0)]
)
def test_an_absurd_safetensors_header_is_refused(shape, byte_count, tmp_path):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, byte_count]}
    header = json.dumps({"weight": entry}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(min(byte_count, 4)))
    with pytest.raises(KdjaxError, match="cannot read"):
        map_tensors(path)


def test_an_index_with_too_many_shards_is_refused(tmp_path):
    index = {"weight_map": {str(number): f"{number}.safetensors" for number in range(10_001)}}
    repository = write_files(tmp_path, config={}, **{"model.safetensors.index": index})
    with pytest.raises(KdjaxError, match="10,001 shards"):
        repository.weights()


@pytest.mark.parametrize("is_zipped", [True, False])
def test_a_small_pytorch_file_cannot_expand_without_limit(is_zipped, tmp_path):
    nested = {}
    for _ in range(7):
        nested = dict.fromkeys(range(50), nested)
    broadcast = {"weight": torch.zeros(1, dtype=torch.half).expand(2**20, 2**20)}
    for saved, message in (broadcast, "expands to"), (nested, "over 1,000,000 entries"):
        torch.save(saved, tmp_path / "t.pt", _use_new_zipfile_serialization=is_zipped)
        with pytest.raises(KdjaxError, match=message):
            read_tensors(tmp_path / "t.pt", bool)


def test_a_compressed_pytorch_file_cannot_expand_without_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t/data/0", bytes(2**25))
    with pytest.raises(KdjaxError, match="expands to"):
        read_tensors(tmp_path / "t.pt", bool)
