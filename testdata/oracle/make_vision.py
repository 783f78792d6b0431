"""Writes tiny models that see, and what transformers makes of some pictures with each.

python make_vision.py OUT_DIR [--only NAME...]
"""

import argparse
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer

from case import Json

BYTE_LEVEL_TOKENIZER = Path(__file__).parent / "tiny" / "llama" / "tokenizer.json"
HIDDEN, VOCAB, REPLY_TOKENS = 64, 352, 6
# Widths and heights: one that shrinks, one that grows, and a strip.
PICTURES = {"wide.png": (90, 52), "small.png": (11, 17), "strip.png": (14, 150)}
CONVERSATIONS = [
    ["wide.png", "What is this?"],
    ["Is ", "small.png", " like ", "strip.png", "?"],
]
TEXT = dict(
    hidden_size=HIDDEN,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    vocab_size=VOCAB,
    max_position_embeddings=2048,
    pad_token_id=0,
    bos_token_id=0,
    eos_token_id=2,
    tie_word_embeddings=True,
)
TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, patch_size=5)
# What a picture's tokens see in the last layer reaches no logits that are compared.
GEMMA_LAYERS = dict(
    num_hidden_layers=3, layer_types=["sliding_attention", "full_attention", "full_attention"]
)
COLOURS = dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.25, 0.3])
# With every expert chosen, rounding can't change a router's choice.
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Family:
    model_type: str
    # The names of transformers' processor, and of its image processor.
    classes: tuple[str, str]
    # The tokens that the tokenizer names, with `image_token` among them, and those that it only has.
    tokens: dict[str, str]
    marker: str
    config: Json
    image_processor: Json
    # The pixels on the side of the tower's patch, and the patches on that of a token.
    patch: int
    merge: int
    processor: Json = field(default_factory=dict)
    more_tokens: tuple[str, ...] = ()
    # It is saved as the first checkpoints were, with a preprocessor_config.json.
    has_older_files: bool = False


def idefics(model_type: str, name: str, image_size: int, patch: int, merge: int) -> Family:
    labels = tuple(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))
    tokens = dict(
        image_token="<image>",
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
        end_of_utterance_token="<end_of_utterance>",
    )
    return Family(
        model_type,
        (f"{name}Processor", f"{name}ImageProcessor"),
        tokens,
        "<image>",
        dict(
            text_config=TEXT | dict(model_type="llama", tie_word_embeddings=False),
            scale_factor=merge,
            vision_config=TOWER | dict(image_size=image_size, patch_size=patch),
            pad_token_id=0,
        ),
        COLOURS
        | dict(size=dict(longest_edge=2 * image_size + 5), max_image_size=dict(longest_edge=image_size)),
        patch,
        merge,
        dict(image_seq_len=(image_size // patch // merge) ** 2),
        labels,
        model_type == "idefics3",
    )


def qwen(model_type: str, **text: Any) -> Family:
    rope = dict(rope_type="default", rope_theta=50.0, mrope_section=[6, 5, 5], mrope_interleaved=True)
    tower: Json = dict(
        depth=3,
        hidden_size=32,
        intermediate_size=48,
        num_heads=2,
        patch_size=4,
        out_hidden_size=HIDDEN,
        num_position_embeddings=25,
    )
    if model_type.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = [0, 1]
        text["num_hidden_layers"] = 3
    else:
        rope |= dict(mrope_section=[4, 2, 2], partial_rotary_factor=0.5)
        text |= dict(
            layer_types=["linear_attention", "full_attention"],
            linear_key_head_dim=16,
            linear_value_head_dim=16,
            linear_num_key_heads=1,
            linear_num_value_heads=2,
        )
    tokens = dict(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    return Family(
        model_type,
        ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
        tokens,
        "<|vision_start|><|image_pad|><|vision_end|>",
        dict(
            text_config=TEXT | dict(rope_parameters=rope) | text,
            vision_config=tower,
            tie_word_embeddings=True,
        ),
        COLOURS | dict(patch_size=4, size=dict(shortest_edge=400, longest_edge=2600)),
        4,
        2,
        has_older_files=model_type == "qwen3_vl",
    )


def gemma4(model_type: str, text: Json, tower: Json) -> Family:
    tokens = dict(
        image_token="<|image|>",
        boi_token="<|image>",
        eoi_token="<image|>",
        audio_token="<|audio|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
    )
    is_unified = model_type == "gemma4_unified"
    # transformers lets the unified models' pictures see past the window, but real windows are longer.
    layers = GEMMA_LAYERS | dict(sliding_window=72 if is_unified else 24, global_head_dim=32)
    name = "Gemma4Unified" if is_unified else "Gemma4"
    return Family(
        model_type,
        (f"{name}Processor", f"{name}ImageProcessor"),
        tokens,
        "<|image|>",
        dict(text_config=TEXT | layers | text, vision_config=tower | dict(patch_size=2)),
        dict(patch_size=2, max_soft_tokens=70),
        6 if is_unified else 2,
        1 if is_unified else 3,
        more_tokens=("<|video|>",),
    )


def families() -> dict[str, Family]:
    gemma4_tower = TOWER | dict(num_key_value_heads=2, head_dim=16, position_embedding_size=96)
    both_ways = dict(use_bidirectional_attention="vision")
    return {
        "idefics3": idefics("idefics3", "Idefics3", 16, 4, 2),
        # Its tiles are no whole number of patches, as in SmolVLM2.
        "smolvlm": idefics("smolvlm", "SmolVLM", 20, 3, 3),
        "qwen3_vl": qwen("qwen3_vl"),
        "qwen3_vl_moe": qwen("qwen3_vl_moe", **EXPERTS),
        "qwen3_5": qwen("qwen3_5"),
        "qwen3_5_moe": qwen("qwen3_5_moe", **EXPERTS, shared_expert_intermediate_size=16),
        "gemma3": Family(
            "gemma3",
            ("Gemma3Processor", "Gemma3ImageProcessor"),
            dict(image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"),
            "<start_of_image>",
            dict(
                text_config=TEXT | GEMMA_LAYERS | dict(sliding_window=12, query_pre_attn_scalar=32),
                vision_config=TOWER | dict(image_size=40),
                mm_tokens_per_image=16,
            ),
            COLOURS | dict(size=dict(height=40, width=40)),
            5,
            2,
            dict(image_seq_length=16),
            has_older_files=True,
        ),
        "gemma4": gemma4(
            "gemma4", both_ways | dict(hidden_size_per_layer_input=0), gemma4_tower | dict(standardize=True)
        ),
        "gemma4_small": gemma4(
            "gemma4",
            dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=VOCAB),
            gemma4_tower | dict(use_clipped_linears=True),
        ),
        "gemma4_unified": gemma4(
            "gemma4_unified", both_ways, dict(mm_embed_dim=32, output_proj_dims=32, mm_posemb_size=40)
        ),
        "mistral3": Family(
            "mistral3",
            ("PixtralProcessor", "PixtralImageProcessor"),
            dict(image_token="[IMG]"),
            "[IMG]",
            dict(
                text_config=TEXT | dict(model_type="mistral", sliding_window=None),
                vision_config=TOWER | dict(model_type="pixtral", hidden_act="silu", image_size=60),
            ),
            COLOURS | dict(patch_size=5, size=dict(longest_edge=55)),
            5,
            2,
            dict(patch_size=5, spatial_merge_size=2),
            ("[IMG_BREAK]", "[IMG_END]"),
        ),
    }


def draw(width: int, height: int) -> Image.Image:
    """Blocks of colour, whose hard edges show any difference between resamplers."""
    blocks = np.random.default_rng(width).integers(
        0, 256, (height // 3 + 1, width // 4 + 1, 3), dtype=np.uint8
    )
    return Image.fromarray(blocks.repeat(3, axis=0).repeat(4, axis=1)[:height, :width])


def make_processor(family: Family) -> Any:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_file(str(BYTE_LEVEL_TOKENIZER)),
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        extra_special_tokens=family.tokens,
    )
    tokenizer.add_tokens(list(family.more_tokens), special_tokens=True)
    processor_class, image_processor_class = (getattr(transformers, name) for name in family.classes)
    parts = dict(tokenizer=tokenizer, image_processor=image_processor_class(**family.image_processor))
    stem = family.classes[0].removesuffix("Processor")
    if "video_processor" in processor_class.get_attributes():
        parts["video_processor"] = getattr(transformers, f"{stem}VideoProcessor")()
    if "feature_extractor" in processor_class.get_attributes():
        parts["feature_extractor"] = getattr(transformers, f"{stem}AudioFeatureExtractor")()
    return processor_class(
        **parts, **family.processor, chat_template=TEMPLATE.replace("MARKER", family.marker)
    )


def make_model(family: Family, tokenizer: Any) -> Any:
    ids = {
        f"{name}_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in family.tokens.items()
        if name
        in ("image_token", "video_token", "boi_token", "eoi_token", "vision_start_token", "vision_end_token")
    }
    config = transformers.AutoConfig.for_model(family.model_type, **family.config, **ids)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            weight.fill_(-1.5 if name.endswith("_min") else 1.25)
        elif name.endswith(("std_bias", "std_scale")):
            weight.copy_(1 + 0.3 * torch.randn_like(weight))
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and family.model_type.startswith("gemma4"):
            # Its scores have no scale of their own, and would be too sharp for 16 bits.
            weight.copy_(0.5 + 0.1 * torch.randn_like(weight))
        elif "A_log" in name:
            weight.copy_(torch.rand_like(weight) - 1)
        elif weight.ndim == 1:
            weight += 0.3 * torch.randn_like(weight)
        elif "position_embed" in name or "pos_embed" in name:
            weight.normal_()
        else:
            fan_in = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            weight.copy_(torch.randn_like(weight) / fan_in**0.5)
    return model.bfloat16()


def save(folder: Path, family: Family, model: Any, processor: Any) -> None:
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family.has_older_files:
        settings = json.loads((folder / "processor_config.json").read_text())
        (folder / "preprocessor_config.json").write_text(
            json.dumps(settings.pop("image_processor"), indent=2) + "\n"
        )
        settings.pop("video_processor", None)
        (folder / "processor_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def tiles_of(family: Family, inputs: Any) -> list[torch.Tensor]:
    """Each tile that the processor made, as channels, rows and columns."""
    values, patch, merge = inputs["pixel_values"], family.patch, family.merge
    if "image_grid_thw" in inputs:
        grids = inputs["image_grid_thw"]
        return [
            rows.view(height // merge, width // merge, merge, merge, 3, -1, patch, patch)[..., 0, :, :]
            .permute(4, 0, 2, 5, 1, 3, 6)
            .reshape(3, height * patch, width * patch)
            for rows, (_, height, width) in zip(values.split(grids.prod(1).tolist()), grids, strict=True)
        ]
    if "image_position_ids" in inputs:
        sizes = inputs["image_position_ids"].amax(1) + 1
        return [
            rows[: width * height]
            .view(height, width, patch, patch, 3)
            .permute(4, 0, 2, 1, 3)
            .reshape(3, height * patch, width * patch)
            for rows, (width, height) in zip(values, sizes, strict=True)
        ]
    if "image_sizes" in inputs:
        return [
            tile[:, :height, :width]
            for tile, (height, width) in zip(values, inputs["image_sizes"], strict=True)
        ]
    return list(values.flatten(0, -4))


def as_patches(family: Family, tile: torch.Tensor) -> torch.Tensor:
    """A tile's bytes, with a row for each patch, and the patches of each token together."""
    mean, deviation = (
        torch.tensor(family.image_processor.get(key, [plain] * 3)).view(3, 1, 1)
        for key, plain in [("image_mean", 0.0), ("image_std", 1.0)]
    )
    patch, merge = family.patch, family.merge
    rows, columns = (side // (patch * merge) for side in tile.shape[1:])
    pixels = (
        ((tile * deviation + mean) * 255)
        .round()
        .to(torch.uint8)[:, : rows * merge * patch, : columns * merge * patch]
    )
    return (
        pixels.reshape(3, rows, merge, patch, columns, merge, patch)
        .permute(1, 4, 2, 5, 3, 6, 0)
        .flatten(0, 3)
        .flatten(1)
    )


def run(model: Any, inputs: Any, placeholder: int) -> dict[str, torch.Tensor]:
    """The rows that the text model is given for the placeholders, and its logits as it goes on greedily."""
    seen: list[Json] = []
    hook = model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True
    )
    reply = model.generate(
        **inputs,
        max_new_tokens=REPLY_TOKENS,
        do_sample=False,
        eos_token_id=None,
        suppress_tokens=[placeholder],
        output_logits=True,
        return_dict_in_generate=True,
    )
    hook.remove()
    features = seen[0]["inputs_embeds"][inputs["input_ids"] == placeholder]
    return dict(
        features=torch.cat([features, *(seen[0].get("deepstack_visual_embeds") or [])], dim=1),
        tokens=reply.sequences[0, -REPLY_TOKENS:].int(),
        logits=torch.cat(reply.logits),
    )


def build(family: Family, folder: Path) -> None:
    processor = make_processor(family)
    save(folder, family, make_model(family, processor.tokenizer), processor)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = []
    tensors: dict[str, torch.Tensor] = {}
    for number, parts in enumerate(CONVERSATIONS):
        content = [
            dict(type="image", path=f"../pictures/{part}")
            if part in PICTURES
            else dict(type="text", text=part)
            for part in parts
        ]
        messages = [dict(role="user", content=content)]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        pictures = [draw(*PICTURES[part]) for part in parts if part in PICTURES]
        inputs = processor(text=[prompt], images=[pictures], return_tensors="pt")
        results = run(model, inputs, model.config.image_token_id)
        results["patches"] = torch.cat([as_patches(family, tile) for tile in tiles_of(family, inputs)])
        tensors |= {f"{number}.{name}": tensor.contiguous() for name, tensor in results.items()}
        expected.append(dict(messages=messages, prompt_ids=inputs["input_ids"][0].tolist()))
    save_file(tensors, folder / "seen.safetensors")
    (folder / "conversations.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    (args.out / "pictures").mkdir(parents=True, exist_ok=True)
    for name, size in PICTURES.items():
        draw(*size).save(args.out / "pictures" / name)
    for name, family in families().items():
        if not args.only or name in args.only:
            torch.manual_seed(zlib.crc32(name.encode()))
            with torch.no_grad():
                build(family, args.out / name)
            print(name)


if __name__ == "__main__":
    main()
