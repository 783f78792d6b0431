"""A checkpoint whose reply is chosen by a word in the user's last message. See scripted.py for how."""

import json
import shutil
from pathlib import Path

from scripted import END_TOKEN, TINY, new_pieces, write_weights

GREETING = "Hello from the script."
THOUGHT = "First I weigh <i>this</i> with **care**."
CONCLUSION = "The answer is forty-two."
ARITHMETIC = r"So 2**3 + 4**2 is **24**, see C:\_tmp and __init__, and \*stars\*."

CODE = 'def greet(name):\n    if name:\n\treturn "<b>" + name  \n\n    return None'
LISTED_CODE = "1. Write this:\n\n   ```python\n" + "".join(f"   {line}\n" for line in CODE.split("\n"))

MARKDOWN = r"""# Title
**Bold**, *slanted*, `a<b`, snake_case_name, main.py and a [link](https://example.invalid/a).
It costs $5 and $10, in $HOME/$USER.

3. One
   - Inner
4. Two

> Quoted

| A | B |
|---|--:|
| 1 | 2 |

Both $x_1^2$ and \(\mathbb{R}\) are inline, and $\nonsense$ is not TeX.
\[
\boxed{\frac{a}{b}}
- c
\]"""

# Its addresses are relative, so anything that it made the browser load would come to the test's own relay.
HOSTILE = r"""<script>document.title='ran'</script><img src=trap onerror="document.title='ran'">
<style>*{display:none}</style><link rel=prefetch href=trap><meta http-equiv=refresh content="0;trap">
<svg onload="document.title='ran'"><image href=trap></svg><iframe src=trap></iframe>
<form action=trap><button id=send>Go</button></form><math href=trap><mglyph src=trap></math>

[script](javascript:document.title='ran') [data](data:text/html,x) [near](trap) ![near](trap)
![far picture](https://example.invalid/a.png)

$\href{trap}{x}$ $\includegraphics{trap}$ $\style{background:url(trap)}{x}$ $\ref{send}$
$\text{</mtext><img src=trap>}$ $$\label{send}\tag{1}\kern-90em\color{red}x$$

```"><img/src=trap>
</code></pre><img src=trap>
```"""

REPLIES = {
    "hello": GREETING,
    "think": f"<think>\n{THOUGHT}\n</think>\n\n{CONCLUSION}",
    "arithmetic": ARITHMETIC,
    "code": f"{LISTED_CODE}   ```\n2. That is the last step of them all.",
    "markdown": MARKDOWN,
    "hostile": HOSTILE,
    "count": "\n\n".join(f"Line {number}" for number in range(1, 101)),
    "forever": "And on and on it goes, and it never comes to an end. ",
}

TEMPLATE = """\
{%- for m in messages %}
    {{- '<|im_start|>' ~ m.role ~ '\\n' }}
    {%- if m.reasoning_content %}{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif %}
    {{- m.content ~ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {%- set ns = namespace(cue='hello') %}
    {%- for word in WORDS if word in messages[-1].content | lower %}{% set ns.cue = word %}{% endfor %}
    {{- '<|im_start|>assistant\\n<|cue_' ~ ns.cue ~ '|>' }}
{%- endif %}"""


def write(folder: Path, context: int) -> None:
    """In a prompt, a character is about a token."""
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    vocabulary: dict[str, int] = tokenizer["model"]["vocab"]
    following: dict[int, int] = {}
    for word, reply in REPLIES.items():
        cue = f"<|cue_{word}|>"
        # A byte-level vocabulary spells a tab so.
        pieces = [cue, *new_pieces(reply.replace("\t", "ĉ"), vocabulary)]
        chain = [vocabulary.setdefault(piece, len(vocabulary)) for piece in pieces]
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": chain[0], "content": cue})
        following |= zip(chain, [*chain[1:], chain[1] if word == "forever" else END_TOKEN], strict=True)

    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(TINY / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("WORDS", repr(list(REPLIES))))
    write_weights(folder, len(vocabulary), following)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
