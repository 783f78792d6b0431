"""Records what transformers renders, for this crate's tests to compare against.

    pip install transformers jinja2
    python record_snippets.py

Each line of snippets.txt is a template, with ⏎ and ␍ for its line endings.
"""

import json
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
REQUEST: dict[str, Any] = {
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "reasoning": "hm"},
    ],
    "chat_template_kwargs": {
        "data": {
            "b": 1,
            "a": "é</x>\"'\n",
            "f": 1e-05,
            "n": None,
            "l": [1, 2, 3],
            "o": {"z": 1, "items": {"type": "x"}},
        }
    },
}


def render(template: str) -> str | None:
    """The prompt, or None if transformers raises."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2024, 2, 5)
        try:
            prompt = tokenizer.apply_chat_template(
                REQUEST["messages"],
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
                **REQUEST["chat_template_kwargs"],
            )
        except Exception:
            return None
    return str(prompt)


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def record_snippets() -> None:
    lines = (HERE / "snippets.txt").read_text(encoding="utf-8").splitlines()
    prompts = [render(line.replace("⏎", "\n").replace("␍", "\r")) for line in lines]
    write(HERE / "snippets.json", {"request": REQUEST, "date": "2024-02-05", "prompts": prompts})


if __name__ == "__main__":
    record_snippets()
