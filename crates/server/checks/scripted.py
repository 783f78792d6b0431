"""A checkpoint that plays an agent's part from a script, for the check of real agents.

Its layer adds nothing, so each token alone decides the next. The chat template looks at the conversation and
ends the prompt with a cue, which is the first token of a chain that spells one of the script's replies.
"""

import json
import shutil
import struct
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TINY = Path(__file__).parents[3] / "testdata/oracle/tiny/llama"
END_TOKEN = 2
PIECE_CHARS = 24
HEAD_DIM = 32

SUMMARY = "The work so far is summed up here."
LAST_WORDS = "All of the work is done."

# Like Qwen3.5's, it writes calls as XML, keeps only the latest exchange's reasoning, and takes no later
# system turn.
TURNS = """\
{%- set ns = namespace(calls=0, last_user=0, summed_up=false) %}
{%- for m in messages %}
    {%- if m.role == 'user' %}{% set ns.last_user = loop.index0 %}{% endif %}
    {%- if m.tool_calls %}{% set ns.calls = ns.calls + 1 %}{% endif %}
    {%- if SUMMARY in m.content %}{% set ns.summed_up = true %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('It must come first.') }}{% endif %}
    {{- '<|im_start|>' ~ m.role ~ '\\n' }}
    {%- if m.reasoning_content and loop.index0 > ns.last_user %}
        {{- '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '\\n<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
        {%- for key, value in call.function.arguments.items() %}
            {%- set text = value if value is string else value | tojson %}
            {{- '<parameter=' ~ key ~ '>\\n' ~ text ~ '\\n</parameter>\\n' }}
        {%- endfor %}
        {{- '</function>\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- set last = messages[-1] %}
    {%- set wants_summary = last.role == 'user' and ns.calls and 'summar' in last.content | lower %}
    {%- if ns.summed_up %}<|cue_done|>
    {%- elif wants_summary or not tools %}<|cue_summary|>
    {%- else %}<|cue_{{ ns.calls if ns.calls < STEPS else STEPS - 2 + (ns.calls - STEPS) % 2 }}|>
    {%- endif %}
{%- endif %}"""


@dataclass
class Call:
    name: str
    arguments: dict[str, str]

    def reply(self, step: int) -> str:
        fields = "".join(
            f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in self.arguments.items()
        )
        call = f"<tool_call>\n<function={self.name}>\n{fields}</function>\n</tool_call>"
        return f"<think>\nThought {step}.\n</think>\n\nRemark {step}.\n{call}"


def write(folder: Path, calls: list[Call]) -> None:
    """The model makes these calls, and then the last two in turns until it is asked for a summary."""
    replies = {str(step): call.reply(step) for step, call in enumerate(calls)}
    replies |= {"summary": SUMMARY, "done": LAST_WORDS}
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    vocabulary: dict[str, int] = tokenizer["model"]["vocab"]
    following: dict[int, int] = {}
    for name, reply in replies.items():
        cue = f"<|cue_{name}|>"
        chain = [
            vocabulary.setdefault(piece, len(vocabulary)) for piece in [cue, *new_pieces(reply, vocabulary)]
        ]
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": chain[0], "content": cue})
        following |= zip(chain, [*chain[1:], END_TOKEN], strict=True)

    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(TINY / "tokenizer_config.json", folder)
    template = TURNS.replace("STEPS", str(len(calls))).replace("SUMMARY", repr(SUMMARY))
    (folder / "chat_template.jinja").write_text(template)
    write_weights(folder, len(vocabulary), following)


def new_pieces(text: str, vocabulary: dict[str, int]) -> list[str]:
    """Cuts ASCII text into tokens that the vocabulary lacks, in its spelling. No prompt can hold those."""
    rest, pieces = text.replace(" ", "Ġ").replace("\n", "Ċ"), list[str]()
    while rest:
        ends = range(min(PIECE_CHARS, len(rest)), len(rest) + 1)
        end = next((end for end in ends if rest[:end] not in vocabulary and rest[:end] not in pieces), 0)
        # Many replies end alike, so such an end joins the pieces before it.
        while not end:
            rest = pieces.pop() + rest
            end = 0 if rest in vocabulary else len(rest)
        pieces.append(rest[:end])
        rest = rest[end:]
    return pieces


def write_weights(folder: Path, tokens: int, following: dict[int, int]) -> None:
    """Each token of a chain has a dimension of its own, which the head turns into the next token."""
    width = (len(following) // HEAD_DIM + 2) * HEAD_DIM
    table, head = [0.0] * (tokens * width), [0.0] * (tokens * width)
    dimensions = {token: place for place, token in enumerate(following, 1)}
    for token in range(tokens):
        place = dimensions.get(token, 0)
        table[token * width + place] = 1.0
        head[following.get(token, END_TOKEN) * width + place] = 8.0

    tensors = {"model.embed_tokens": ([tokens, width], table), "lm_head": ([tokens, width], head)}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = ([width], [1.0] * width)
    for name in [
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ]:
        shape = [width, HEAD_DIM] if name in ("self_attn.o", "mlp.down") else [HEAD_DIM, width]
        tensors[f"model.layers.0.{name}_proj"] = (shape, [0.0] * (width * HEAD_DIM))
    header: dict[str, Any] = {}
    data = bytearray()
    for name, (shape, values) in tensors.items():
        start = len(data)
        data += array("f", values).tobytes()
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)

    sizes = {
        "vocab_size": tokens,
        "hidden_size": width,
        "intermediate_size": HEAD_DIM,
        "num_hidden_layers": 1,
    }
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HEAD_DIM}
    rest = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "max_position_embeddings": 1 << 18}
    config = json.loads((TINY / "config.json").read_text()) | sizes | heads | rest
    (folder / "config.json").write_text(json.dumps(config))
