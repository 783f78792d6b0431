"""Writes what transformers answers about two drawings with SmolVLM.

python make_real_vision.py real/SmolVLM-256M-Instruct.json
"""

import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw

from case import Json

MODEL, REVISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
REPLY_TOKENS = 32


def house() -> Image.Image:
    picture = Image.new("RGB", (640, 400), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 320, 640, 400), "green")
    draw.rectangle((200, 180, 420, 340), "white")
    draw.polygon([(180, 180), (310, 80), (440, 180)], "red")
    draw.rectangle((290, 250, 330, 340), "brown")
    draw.ellipse((520, 30, 600, 110), "yellow")
    return picture


def banner() -> Image.Image:
    picture = Image.new("RGB", (700, 90), "white")
    ImageDraw.Draw(picture).text((20, 15), "Closed on Monday", "black", font_size=56)
    return picture


def as_part(piece: Image.Image | str) -> Json:
    if isinstance(piece, str):
        return dict(type="text", text=piece)
    file = io.BytesIO()
    piece.save(file, "PNG", optimize=True)
    return dict(type="image", url=f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")


def answer(processor: Any, model: Any, name: str, pieces: list[Image.Image | str]) -> Json:
    messages = [dict(role="user", content=[as_part(piece) for piece in pieces])]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        text=prompt, images=[piece for piece in pieces if not isinstance(piece, str)], return_tensors="pt"
    )
    reply = model.generate(
        **inputs,
        max_new_tokens=REPLY_TOKENS,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    greedy_ids = reply.sequences[0, -REPLY_TOKENS:].tolist()
    tops = [logits[0].log_softmax(-1).topk(5) for logits in reply.logits]
    return dict(
        name=name,
        messages=messages,
        prompt=prompt,
        prompt_ids=inputs["input_ids"][0].tolist(),
        greedy_ids=greedy_ids,
        text=processor.decode(greedy_ids),
        top5=[
            dict(ids=top.indices.tolist(), logprobs=[round(value, 4) for value in top.values.tolist()])
            for top in tops
        ],
    )


def main(out: Path) -> None:
    processor = transformers.AutoProcessor.from_pretrained(MODEL, revision=REVISION)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        MODEL, revision=REVISION, dtype=torch.float32
    )
    conversations = [
        answer(processor, model, "one picture", [house(), "Describe this picture."]),
        answer(
            processor,
            model,
            "two pictures",
            [house(), banner(), "What does the sign say, and what is in the drawing?"],
        ),
    ]
    file = dict(
        model=MODEL, revision=REVISION, transformers=transformers.__version__, conversations=conversations
    )
    out.write_text(json.dumps(file) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
