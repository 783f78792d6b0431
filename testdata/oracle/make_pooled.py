"""Writes tiny embedders and rerankers, and what sentence-transformers makes of some texts with each.

    python make_pooled.py OUT_DIR [--only NAME...]
"""

import argparse
import json
import shutil
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from case import Json
from make_heads import randomize, round_weights

BYTE_LEVEL_TOKENIZER = Path(__file__).parent / "tiny" / "llama" / "tokenizer.json"
HIDDEN, VOCAB, LIMIT = 64, 320, 160
SHAPE = dict(hidden_size=HIDDEN, intermediate_size=HIDDEN, num_hidden_layers=2, num_attention_heads=2,
             vocab_size=VOCAB)
DECODER = SHAPE | dict(num_key_value_heads=1, head_dim=32, max_position_embeddings=LIMIT, rms_norm_eps=0.01)
# A large epsilon shows whether it was read. Positions after the pad id take two more rows.
BERT = SHAPE | dict(layer_norm_eps=0.01, max_position_embeddings=LIMIT)
ROBERTA = BERT | dict(max_position_embeddings=LIMIT + 2, type_vocab_size=1)
MODERNBERT = SHAPE | dict(
    num_hidden_layers=4, local_attention=8, max_position_embeddings=LIMIT, norm_eps=0.01, pad_token_id=0,
    bos_token_id=2, eos_token_id=3, cls_token_id=2, sep_token_id=3)
PROMPTS = {"query": "the query: ", "document": "a document: "}
QUERY = "Where does the grain go?"
STORY = "The river runs past the mill, and the wheel turns all day. Grain comes in by cart. "
# The last is past every limit, so it is cut.
TEXTS = ["a", "The wheel turns.", "  Café, NAÏVE\t你好 🙂\n", "Flour goes out by boat, 12 sacks a day.",
         "the end [SEP] </s> <pad> goes on", STORY, STORY.upper()[::-1], STORY * 12]
RERANKER_TEMPLATE = (
    "{% set find = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first %}"
    "<|im_start|>{{ find | default('Judge') }}\n{% for m in messages if m.role != 'system' %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}<|im_end|>\n<|im_start|>answer\n")


def pieces() -> list[str]:
    """The letters of the texts, and their commonest words."""
    text = " ".join([QUERY, *TEXTS, *PROMPTS.values()])
    words = [word for word, _ in Counter(text.lower().split()).most_common(40) if word.isalpha()]
    return sorted({*(text + text.lower()).replace("好", ""), *words} - set(" \t\n"))


def word_pieces(specials: list[str]) -> dict[str, int]:
    spellings = specials + pieces() + ["##" + piece for piece in pieces() if len(piece) == 1]
    return {spelling: index for index, spelling in enumerate(spellings)}


def bert_tokenizer(**options: Any) -> Any:
    return transformers.BertTokenizer(word_pieces(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]), **options)


def unigram_tokenizer() -> Any:
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    spellings = ["▁", *pieces(), *("▁" + piece for piece in pieces())]
    scored = [(spelling, -2 - index / 97) for index, spelling in enumerate(spellings)]
    return transformers.XLMRobertaTokenizer([(special, 0.0) for special in specials] + scored)


def byte_level_tokenizer(frame: str, **options: Any) -> Any:
    """`frame` says which special tokens surround a text."""
    tokenizer = Tokenizer.from_file(str(BYTE_LEVEL_TOKENIZER))
    specials = [("<|endoftext|>", 0), ("<|im_start|>", 1), ("<|im_end|>", 2)]
    pair = frame + " $B:1 <|im_end|>:1"
    tokenizer.post_processor = processors.TemplateProcessing(frame, pair, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|endoftext|>", **options)


def save_model(folder: Path, name: str, tokenizer: Any, **config: Any) -> None:
    """A checkpoint of transformers' class `name`, with weights that bfloat16 holds."""
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**config))
    randomize(model)
    model.bfloat16().save_pretrained(folder)
    tokenizer.model_max_length = LIMIT
    tokenizer.save_pretrained(folder)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=1) + "\n")


def save_old_pipeline(folder: Path, pooling: str, normalizes: bool, **transformer: Any) -> None:
    """The files as releases before the sixth wrote them, which is how most models are published."""
    steps = [("", "Transformer"), ("1_Pooling", "Pooling")] + [("2_Normalize", "Normalize")] * normalizes
    write_json(folder / "modules.json", [
        dict(idx=index, name=str(index), path=path, type=f"sentence_transformers.models.{kind}")
        for index, (path, kind) in enumerate(steps)])
    switches = {f"pooling_mode_{mode}": mode == pooling for mode in ["cls_token", "mean_tokens", "lasttoken"]}
    write_json(folder / "1_Pooling" / "config.json", dict(word_embedding_dimension=HIDDEN) | switches)
    write_json(folder / "sentence_bert_config.json", dict(max_seq_length=LIMIT - 10) | transformer)


def save_new_pipeline(folder: Path, *steps: torch.nn.Module, **options: Any) -> None:
    for step in steps:
        randomize(step)
    model = SentenceTransformer(modules=[modules.Transformer(str(folder)), *steps], device="cpu", **options)
    round_weights(model)
    model.save(str(folder), create_model_card=False)


def bert(folder: Path) -> None:
    save_model(folder, "BertModel", bert_tokenizer(do_lower_case=False), **BERT)
    save_old_pipeline(folder, "mean_tokens", True, do_lower_case=True)


def bert_dense(folder: Path) -> None:
    save_model(folder, "BertModel", bert_tokenizer(), **BERT | dict(num_attention_heads=4))
    modes = ["max", "mean_sqrt_len_tokens", "weightedmean", "cls"]
    pooling = modules.Pooling(HIDDEN, modes, include_prompt=False)
    steps = pooling, modules.Dense(len(modes) * HIDDEN, 32), modules.LayerNorm(32)
    save_new_pipeline(folder, *steps, prompts=PROMPTS, default_prompt_name="document")


def bert_reranker(folder: Path) -> None:
    save_model(folder, "BertForSequenceClassification", bert_tokenizer(), num_labels=1, **BERT)


def mpnet(folder: Path) -> None:
    tokenizer = transformers.MPNetTokenizer(word_pieces(["<s>", "<pad>", "</s>", "[UNK]", "<mask>"]))
    save_model(folder, "MPNetModel", tokenizer, **ROBERTA)
    save_old_pipeline(folder, "mean_tokens", True)


def roberta(folder: Path) -> None:
    tokenizer = byte_level_tokenizer("<|im_start|> $A <|im_end|>")
    config = ROBERTA | dict(pad_token_id=0, num_attention_heads=1)
    save_model(folder, "RobertaForMaskedLM", tokenizer, **config)


def xlm_roberta(folder: Path) -> None:
    save_model(folder, "XLMRobertaModel", unigram_tokenizer(), **ROBERTA)
    save_old_pipeline(folder, "cls_token", True)


def xlm_roberta_reranker(folder: Path) -> None:
    save_model(folder, "XLMRobertaForSequenceClassification", unigram_tokenizer(), num_labels=1, **ROBERTA)


def nomic_bert(folder: Path) -> None:
    rope = dict(rope_type="default", rope_theta=50)
    save_model(folder, "NomicBertModel", bert_tokenizer(), rope_parameters=rope, **BERT)
    save_old_pipeline(folder, "mean_tokens", False)


def modernbert_rope() -> Json:
    thetas = dict(full_attention=400, sliding_attention=20)
    return {kind: dict(rope_type="default", rope_theta=theta) for kind, theta in thetas.items()}


def modernbert(folder: Path) -> None:
    save_model(folder, "ModernBertModel", bert_tokenizer(), rope_parameters=modernbert_rope(), **MODERNBERT)
    save_new_pipeline(folder, modules.Pooling(HIDDEN, "mean"), modules.Normalize(), prompts=PROMPTS)


def modernbert_reranker(folder: Path) -> None:
    head = dict(num_labels=1, classifier_pooling="mean", norm_bias=True, attention_bias=True, mlp_bias=True)
    save_model(folder, "ModernBertForSequenceClassification", bert_tokenizer(), **MODERNBERT | head)


def qwen3_embedding(folder: Path) -> None:
    tokenizer = byte_level_tokenizer("$A <|endoftext|>", padding_side="left")
    save_model(folder, "Qwen3Model", tokenizer, tie_word_embeddings=True, **DECODER)
    save_old_pipeline(folder, "lasttoken", True)
    write_json(folder / "config_sentence_transformers.json", dict(prompts=PROMPTS, default_prompt_name=None))


def embeddinggemma(folder: Path) -> None:
    layers = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=12)
    save_model(folder, "Gemma3TextModel", byte_level_tokenizer("<|im_start|> $A <|im_end|>"),
               use_bidirectional_attention=True, query_pre_attn_scalar=32, **DECODER | layers)
    dense = [modules.Dense(*widths, bias=False, activation_function=torch.nn.Identity())
             for widths in [(HIDDEN, 128), (128, HIDDEN)]]
    save_new_pipeline(folder, modules.Pooling(HIDDEN, "mean"), *dense, modules.Normalize(), prompts=PROMPTS)


def qwen3_reranker(folder: Path) -> None:
    tokenizer = byte_level_tokenizer("$A", chat_template=RERANKER_TEMPLATE)
    tokenizer.add_tokens(["yes", "no", "<think>"])
    config = DECODER | dict(vocab_size=len(tokenizer), tie_word_embeddings=True)
    save_model(folder, "Qwen3ForCausalLM", tokenizer, **config)
    CrossEncoder(str(folder), device="cpu", prompts=PROMPTS).save(str(folder), create_model_card=False)


CASES: list[Callable[[Path], None]] = [
    bert, bert_dense, bert_reranker, mpnet, roberta, xlm_roberta, xlm_roberta_reranker, nomic_bert,
    modernbert, modernbert_reranker, qwen3_embedding, embeddinggemma, qwen3_reranker]


def expected(folder: Path) -> Json:
    """Each text runs alone, so that padding plays no part."""
    options: Json = dict(device="cpu", model_kwargs=dict(dtype=torch.float32))
    if folder.name.endswith("_reranker"):
        reranker = CrossEncoder(str(folder), activation_fn=torch.nn.Identity(), **options)
        logits = reranker.predict([(QUERY, text) for text in TEXTS], batch_size=1)
        return dict(query=QUERY, texts=TEXTS, vectors=[[logit] for logit in logits.tolist()])
    model = SentenceTransformer(str(folder), **options)
    name = "query" if model.prompts.get("query") and not model.default_prompt_name else None
    vectors = model.encode(TEXTS, prompt_name=name, batch_size=1).tolist()
    return dict(prompt_name=name, texts=TEXTS, vectors=[[float(f"{x:.7g}") for x in row] for row in vectors])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    args = parser.parse_args()
    for case in CASES:
        if args.only and case.__name__ not in args.only:
            continue
        folder = args.out / case.__name__
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(zlib.crc32(case.__name__.encode()))
        case(folder)
        (folder / "expected.json").write_text(json.dumps(expected(folder), ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
