"""Writes tiny checkpoints with draft heads, and the logits that those heads should give.

    python make_heads.py OUT_DIR [--only NAME...]
"""

import argparse
import copy
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama

from case import Json

TINY = Path(__file__).parent / "tiny"
TOKENIZER_CASE = "llama"
LENGTH, HIDDEN, VOCAB = 40, 64, 320
UNLISTED_LOGIT = -1e4
# What the trained model and its head learn by heart.
TEXT = (
    "The river runs past the mill, and the wheel turns all day. Grain comes in by cart, "
    "flour goes out by boat, and the miller writes each sack in his book. "
    "When the water is low he mends the gears and waits for rain."
)

# Gives the logits of the first two draft tokens after each position.
Drafts = Callable[[Tensor], tuple[Tensor, Tensor]]


def randomize(module: nn.Module) -> None:
    """Gives every weight a value that matters, and that bfloat16 holds."""
    for name, weight in module.named_parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
        else:
            weight.data = torch.randn_like(weight) / weight.shape[-1] ** 0.5
        if "A_log" in name:
            weight.data = torch.rand_like(weight) - 1
    round_weights(module)


def round_weights(module: nn.Module) -> None:
    for weight in module.parameters():
        weight.data = weight.data.bfloat16().float()


def narrowed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}


def as_saved(model: Any) -> dict[str, Tensor]:
    """A model's tensors under the names that its checkpoints have."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return narrowed({name: t.clone() for name, t in load_file(Path(folder, "model.safetensors")).items()})


def new_model(case: str, **changes: Any) -> Any:
    config = json.loads((TINY / case / "config.json").read_text()) | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    randomize(model)
    return model.eval()


def load_model(case: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(TINY / case, dtype=torch.float32).eval()


def chained(states: Tensor, tokens: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """For a head with a KV cache: its states after each position, and after it has taken one of its own."""
    first = run(states[:, :LENGTH], tokens[:, 1 : LENGTH + 1])
    second = [
        run(torch.cat([states[:, :end], first[:, end - 1 : end]], 1), tokens[:, 1 : end + 2])[0, -1]
        for end in range(1, LENGTH + 1)
    ]
    return first[0], torch.stack(second)


class Mtp(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    """A model with its MTP head, whose layer and final norm are those of its family with one layer."""

    def __init__(self, case: str, kinds_key: str | None, kinds: list[str], **changes: Any) -> None:
        super().__init__()
        changes |= {"hidden_size": HIDDEN, "vocab_size": VOCAB, "tie_word_embeddings": False}
        self.model = new_model(
            case, num_hidden_layers=2, **changes, **({kinds_key: kinds} if kinds_key else {})
        )
        changes |= {kinds_key: kinds[-1:]} if kinds_key else {"first_k_dense_replace": 0}
        self.block = new_model(case, num_hidden_layers=1, **changes)
        self.joint = nn.ModuleDict(
            {name: copy.deepcopy(self.model.model.norm) for name in ("enorm", "hnorm")}
        )
        self.joint["eh_proj"] = nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
        randomize(self.joint)

    def states(self, tokens: Tensor) -> Tensor:
        return self.model.model(tokens, use_cache=False).last_hidden_state

    def forward(self, states: Tensor, tokens: Tensor) -> Tensor:
        halves = [self.joint["enorm"](self.model.model.embed_tokens(tokens)), self.joint["hnorm"](states)]
        x = self.joint["eh_proj"](torch.cat(halves, -1))
        return self.block.model(inputs_embeds=x, use_cache=False).last_hidden_state

    def drafts(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        first, second = chained(self.states(tokens), tokens, self)
        return self.model.lm_head(first), self.model.lm_head(second)

    def learn(self, text: str) -> None:
        ids = Tokenizer.from_file(str(TINY / TOKENIZER_CASE / "tokenizer.json")).encode(text).ids
        tokens = torch.tensor([ids])
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        for _ in range(150):
            states, loss = self.states(tokens), torch.zeros(())
            for ahead in range(1, 5):
                logits = self.model.lm_head(states[0, :-1])
                loss += nn.functional.cross_entropy(logits, tokens[0, ahead:])
                states = self(states[:, :-1], tokens[:, ahead:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        round_weights(self)

    def save(self, folder: Path) -> None:
        is_qwen = self.model.config.model_type.startswith("qwen")
        layer = "mtp.layers.0." if is_qwen else "model.layers.2."
        qwen_names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
        tensors, block = as_saved(self.model), as_saved(self.block)
        tensors |= {
            name.replace("model.layers.0.", layer): t for name, t in block.items() if ".layers." in name
        }
        tensors["mtp.norm.weight" if is_qwen else f"{layer}shared_head.norm.weight"] = block[
            "model.norm.weight"
        ]
        for name, qwen_name in qwen_names.items():
            module = f"mtp.{qwen_name}" if is_qwen else layer + name
            tensors[f"{module}.weight"] = self.joint.state_dict()[f"{name}.weight"].bfloat16()
        if self.model.config.model_type == "deepseek_v3":
            tensors[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        config = self.model.config.to_diff_dict() | {"dtype": "bfloat16"}
        save(folder, config, tensors)
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(TINY / TOKENIZER_CASE / name, folder)


def save(folder: Path, config: Json, tensors: dict[str, Tensor]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def mtp(folder: Path, case: str, kinds_key: str | None, kinds: list[str], **changes: Any) -> Drafts:
    head = Mtp(case, kinds_key, kinds, **changes)
    if case == "qwen3_5_text":
        with torch.enable_grad():
            head.learn(TEXT)
    head.save(folder)
    return head.drafts


def assistant(folder: Path, case: str, model_type: str, ordered: bool) -> Drafts:
    model = load_model(case)
    text_config = json.loads((TINY / case / "config.json").read_text())
    full_layer = next(iter(text_config["per_layer_config"].values()))
    text_config |= {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "per_layer_config": {"1": full_layer},
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    sizes = {
        "backbone_hidden_size": model.config.hidden_size,
        "num_centroids": 16,
        "centroid_intermediate_top_k": 5,
    }
    config = AutoConfig.for_model(
        model_type, text_config=text_config, use_ordered_embeddings=ordered, **sizes
    )
    head = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    randomize(head)
    if ordered:
        head.masked_embedding.token_ordering.copy_(torch.randperm(model.config.vocab_size))
    save(folder, config.to_diff_dict(), as_saved(head))
    (folder / "model.txt").write_text(f"{case}\n")

    def after(tokens: Tensor, end: int) -> list[Tensor]:
        seen = model(
            tokens[:, :end], output_hidden_states=True, return_shared_kv_states=True, use_cache=False
        )
        # While it decodes, the model's cache has only the keys in its window.
        caches, window = dict(seen.shared_kv_states), model.config.sliding_window
        caches["sliding_attention"] = tuple(t[:, :, -window:] for t in caches["sliding_attention"])
        state, logits = seen.hidden_states[-1][:, -1:], []
        for token in tokens[:, end : end + 2].split(1, dim=1):
            x = torch.cat([model.get_input_embeddings()(token), state], -1)
            output = head(inputs_embeds=x, position_ids=torch.tensor([[end]]), shared_kv_states=caches)
            state, row = output.last_hidden_state, output.logits[0, 0]
            logits.append(row.masked_fill(row == row.min(), UNLISTED_LOGIT) if ordered else row)
        return logits

    def drafts(tokens: Tensor) -> tuple[Tensor, Tensor]:
        first, second = zip(*(after(tokens, end) for end in range(1, LENGTH + 1)), strict=True)
        return torch.stack(first), torch.stack(second)

    return drafts


class Eagle3(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    """transformers has no EAGLE-3, so this builds one from its Llama's parts."""

    def __init__(self, config: Any, model_hidden: int, draft_vocab: int, norm_before_residual: bool) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.norm_before_residual = norm_before_residual
        self.fc = nn.Linear(3 * model_hidden, hidden, bias=False)
        self.midlayer: Any = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            rows = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, rows, bias=False))
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, draft_vocab, bias=False)
        randomize(self)

    def forward(self, states: Tensor, embeddings: Tensor) -> Tensor:
        layer = self.midlayer
        normed = layer.hidden_norm(states)
        angles = self.rotary(states, torch.arange(states.shape[1])[None])
        h, _ = layer.self_attn(torch.cat([layer.input_layernorm(embeddings), normed], -1), angles, None)
        x = (normed if self.norm_before_residual else states) + h
        return x + layer.mlp(layer.post_attention_layernorm(x))


def eagle3(folder: Path, case: str, speculators: bool) -> Drafts:
    model = load_model(case)
    model_hidden, vocab, draft_vocab = model.config.hidden_size, model.config.vocab_size, 96
    layer = {
        "model_type": "llama",
        "hidden_size": HIDDEN if speculators else model_hidden,
        "vocab_size": vocab,
    }
    layer |= {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    layer |= {"num_hidden_layers": 1, "rms_norm_eps": 0.01, "rope_theta": 300.0}
    config = AutoConfig.for_model(**layer, attn_implementation="sdpa")
    head = Eagle3(config, model_hidden, draft_vocab, norm_before_residual=speculators)
    listed = torch.randperm(vocab)[:draft_vocab].sort().values
    tensors = head.state_dict() | {"d2t": listed - torch.arange(draft_vocab)}
    tensors["t2d"] = torch.isin(torch.arange(vocab), listed)

    table, taps = model.get_input_embeddings().weight, [0, 1, 2]
    if speculators:
        table = tensors["embed_tokens.weight"] = torch.randn(vocab, HIDDEN).bfloat16().float()
        tensors = {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}
        file = {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": layer,
            "norm_before_residual": True,
        }
        file["eagle_aux_hidden_state_layer_ids"] = taps = [1, 2, 3]
    else:
        file = layer | {"architectures": ["LlamaForCausalLMEagle3"]}
    save(folder, file | {"draft_vocab_size": draft_vocab}, narrowed(tensors))
    (folder / "model.txt").write_text(f"{case}\n")

    def logits(states: Tensor) -> Tensor:
        return torch.full((LENGTH, vocab), UNLISTED_LOGIT).index_copy(
            1, listed, head.lm_head(head.norm(states))
        )

    def drafts(tokens: Tensor) -> tuple[Tensor, Tensor]:
        layer_inputs = model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        states = head.fc(torch.cat([layer_inputs[tap] for tap in taps], -1))
        first, second = chained(states, tokens, lambda states, ids: head(states, table[ids]))
        return logits(first), logits(second)

    return drafts


HYBRID = ["linear_attention", "full_attention"]
# Every token takes every expert, so that rounding can't change a router's choice.
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
}
NEXTN = EXPERTS | {"first_k_dense_replace": 1, "intermediate_size": 32, "num_nextn_predict_layers": 1}

CASES: dict[str, Callable[[Path], Drafts]] = {
    "qwen3_5_trained": lambda out: mtp(out, "qwen3_5_text", "layer_types", HYBRID, intermediate_size=64),
    "qwen3_5_moe": lambda out: mtp(out, "qwen3_5_moe_text", "layer_types", HYBRID, **QWEN_EXPERTS),
    "qwen3_next": lambda out: mtp(
        out, "qwen3_next", "layer_types", HYBRID, **QWEN_EXPERTS, mlp_only_layers=[]
    ),
    "glm4_moe": lambda out: mtp(out, "glm4_moe", None, [], **NEXTN),
    "glm4_moe_lite": lambda out: mtp(out, "glm4_moe_lite", "mlp_layer_types", ["dense", "sparse"], **NEXTN),
    "deepseek_v3": lambda out: mtp(out, "deepseek_v3", None, [], **NEXTN),
    "gemma4_assistant": partial(assistant, case="gemma4_text", model_type="gemma4_assistant", ordered=True),
    "gemma4_unified_assistant": partial(
        assistant, case="gemma4_unified_text", model_type="gemma4_unified_assistant", ordered=False
    ),
    "eagle3": partial(eagle3, case="llama", speculators=False),
    "eagle3_speculators": partial(eagle3, case="gemma4_text", speculators=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    for name in args.only:
        torch.manual_seed(0)
        folder = args.out / name
        folder.mkdir(parents=True, exist_ok=True)
        tokens = torch.randint(3, 272, (1, LENGTH + 2))
        with torch.no_grad():
            drafts = CASES[name](folder)(tokens)
        for depth, logits in enumerate(drafts, 1):
            save_file(
                {"tokens": tokens[0, :LENGTH].int(), "logits": logits}, folder / f"draft_{depth}.safetensors"
            )


if __name__ == "__main__":
    main()
