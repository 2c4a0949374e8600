"""Tiny random models that see, and what transformers makes of a conversation with pictures."""

import base64
import copy
import io
import json
import string

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from kobento.protocol.openai.chat import ChatCompletionBody
from tests import support, tiny

_TILE_NAMES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SPECIAL = ["<image>", "<begin>", "<finish>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SPECIAL += _TILE_NAMES
IMAGE, BEGIN, FINISH = range(tiny.VOCAB, tiny.VOCAB + 3)
VOCAB = tiny.VOCAB + len(SPECIAL)
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ PICTURE if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)

_TOWER = {"hidden_size": 40, "intermediate_size": 52, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24}
_TILES = {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}}
_GEMMA = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 24}
_QWEN = {"depth": 2, "num_heads": 2, "out_hidden_size": 36, "num_position_embeddings": 25}
_QWEN_ROPE = {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 3, 1], "partial_rotary_factor": 0.5}}

# The text model's family and changes, the tower, the other settings, and the image processor's class and settings.
FAMILIES = {
    "idefics3": ("llama", {}, _SIGLIP, {"scale_factor": 2}, "Idefics3ImageProcessorPil", _TILES),
    "smolvlm": ("llama", {}, _SIGLIP, {"scale_factor": 3}, "SmolVLMImageProcessorPil", _TILES),
    "gemma4": (
        "gemma4",
        {"vocab_size_per_layer_input": VOCAB},
        _TOWER | _GEMMA | {"use_clipped_linears": True, "position_embedding_size": 900},
        {"boi_token_id": BEGIN, "eoi_token_id": FINISH},
        "Gemma4ImageProcessorPil",
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
    "qwen3_5": (
        "qwen3_5",
        _QWEN_ROPE,
        _TOWER | _QWEN,
        {},
        "Qwen2VLImageProcessorPil",
        {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
    ),
}
BUDGETS = {"gemma4": 70}  # max_image_tokens, where the default would give more tokens than the processor's settings


def model(family):
    text_family, changes, tower, others, _, _ = FAMILIES[family]
    text = tiny.config(text_family, vocab_size=VOCAB, **changes).to_dict()
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=copy.deepcopy(tower), image_token_id=IMAGE, **others
    )
    torch.manual_seed(0)
    whole = tiny.scramble(AutoModelForImageTextToText.from_config(config))
    with torch.no_grad():
        for name, bound in whole.named_buffers():
            if name.endswith(("put_min", "put_max")):  # each is another, and near enough to matter
                bound.fill_((1 + torch.rand(()).item()) * (1 if name.endswith("max") else -1))
        for module in whole.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                module.weight *= 0.25
    return whole


def tokenizer(family):
    picture = "<begin><image><finish>" if family == "qwen3_5" else "<image>"
    return tiny.tokenizer(TEMPLATE.replace("PICTURE", repr(picture)), extra=SPECIAL)


def image_processor(family):
    *_, name, settings = FAMILIES[family]
    return getattr(transformers, name)(**copy.deepcopy(settings))


def save(folder, family, dtype=torch.float32):
    model(family).to(dtype).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    image_processor(family).save_pretrained(folder)
    return folder


def picture(seed, width=50, height=30):
    """Smooth patches of colour, so that turning or moving it shows."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url_of(image):
    content = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def shows(*content, **more):
    """A user's message of texts and pictures, in OpenAI's shape."""

    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        return {"type": "image_url", "image_url": {"url": url_of(given), **more}}

    return {"role": "user", "content": list(map(part, content))}


def request(*messages, **fields):
    defaults = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return ChatCompletionBody(messages=list(messages), **defaults | fields).request()


def processed(family, turns):
    """What transformers' processor gives a model, for turns that are each a role and a list of texts and pictures.

    Its classes for Gemma and Qwen need torchvision for videos, so only their methods for pictures are used.
    """
    images = [given for _, content in turns for given in content if not isinstance(given, str)]
    messages = [
        {
            "role": role,
            "content": [
                {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content
            ],
        }
        for role, content in turns
    ]
    words, pixels = tokenizer(family), image_processor(family)
    text = words.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    if family in ("idefics3", "smolvlm"):
        tokens = (6 // FAMILIES[family][3]["scale_factor"]) ** 2
        return dict(
            transformers.Idefics3Processor(pixels, words, tokens)(images=[images], text=text, return_tensors="pt")
        )
    inputs = dict(pixels(images, return_tensors="pt"))
    processor = object.__new__(transformers.Gemma4Processor if family == "gemma4" else transformers.Qwen3VLProcessor)
    vars(processor).update(image_token="<image>", boi_token="<begin>", eoi_token="<finish>", image_processor=pixels)
    first, *later = text.split("<image>")
    text = first + "".join(processor.replace_image_token(inputs, index) + rest for index, rest in enumerate(later))
    inputs.pop("num_soft_tokens_per_image", None)
    ids = torch.tensor([words.encode(text, add_special_tokens=False)])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}


@torch.inference_mode()
def expected_logits(whole, inputs, answer):
    """transformers' logits for each token of an answer, in one pass."""
    more = torch.tensor([answer[:-1]], dtype=torch.long)
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], more], dim=1)
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    return whole(**inputs, use_cache=False).logits[0, -len(answer) :].float().numpy()


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def speller(folder, family):
    """A model that answers in letters alone, so that no answer is empty and any can be shown."""
    letters = tokenizer(family).convert_tokens_to_ids(list(string.ascii_letters))
    others = [token for token in range(VOCAB) if token not in letters]
    support.edit_json(save(folder, family) / "generation_config.json", suppress_tokens=others)
    return folder


def served(**folders):
    """The entries of a settings file, for models that answer alike each time."""
    defaults = {"temperature": 0, "max_tokens": 16}
    return [{"name": name, "source": str(folder), "defaults": defaults} for name, folder in folders.items()]


def photo():
    """A phone's JPEG of 12 megapixels, which was taken upright and is stored on its side."""
    grain = np.random.default_rng(0).integers(0, 32, (3024, 4032, 1), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(np.asarray(picture(1, 4032, 3024)) & 224 | grain), "JPEG", quality=92, exif=exif)
