"""Checks that lm-eval scores a multiple-choice task alike through the server and through transformers.

The task is written to local files, and both sides compute in float32.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from serving import arguments, serve

MAX_DIFFERENCE = 1e-3
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Iceland": "Reykjavík", "Kenya": "Nairobi", "Canada": "Ottawa",
    "Brazil": "Brasília", "Mongolia": "Ulaanbaatar", "Ethiopia": "Addis Ababa", "Moldova": "Chișinău",
    "Australia": "Canberra", "Burkina Faso": "Ouagadougou", "Argentina": "Buenos Aires",
}  # fmt: skip


def write_task(folder: Path) -> None:
    """A model knows most of the capitals and few of the sums, so that its score is neither 0 nor 1."""
    generator = random.Random(0)
    answers = {f"What is the capital of {country}?": city for country, city in CAPITALS.items()}
    terms = [(generator.randrange(100), generator.randrange(100)) for _ in range(12)]
    sums = {f"What is {a} + {b}?": str(a + b) for a, b in terms}
    with (folder / "questions.jsonl").open("w") as file:
        for group in [answers, sums]:
            for question, answer in group.items():
                choices = sorted([answer, *generator.sample(sorted(set(group.values()) - {answer}), 3)])
                row = dict(question=question, choices=choices, gold=choices.index(answer))
                print(json.dumps(row), file=file)
    task = dict(
        task="local",
        dataset_path="json",
        dataset_kwargs=dict(data_files=dict(test=str(folder / "questions.jsonl")), cache_dir=str(folder)),
        test_split="test",
        output_type="multiple_choice",
        doc_to_text="Question: {{question}}\nAnswer:",
        doc_to_choice="choices",
        doc_to_target="gold",
        metric_list=[dict(metric="acc"), dict(metric="acc_norm")],
    )
    (folder / "local.yaml").write_text(json.dumps(task))


def evaluate(folder: str, backend: str, **settings: Any) -> tuple[dict[str, float], list[Any]]:
    """The metrics, and for each choice its log-likelihood and whether it is the greedy one."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    found = lm_eval.simple_evaluate(
        backend, settings, ["local"], num_fewshot=2, batch_size=8, device="cpu", task_manager=manager
    )
    metrics = {name: found["results"]["local"][f"{name},none"] for name in ["acc", "acc_norm"]}
    return metrics, [choice for sample in found["samples"]["local"] for choice in sample["filtered_resps"]]


def main() -> None:
    args = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder))
        expected, their_choices = evaluate(folder, "hf", pretrained=args.model, dtype="float32")
        with serve(args, "--precision", "f32") as server:
            url = server.url + "/v1/completions"
            metrics, choices = evaluate(folder, "local-completions", model=args.model, base_url=url)
    pairs = list(zip(choices, their_choices, strict=True))
    difference = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
    print(f"celer: {metrics}\ntransformers: {expected}\n{len(pairs)} log-likelihoods within {difference:.1e}")
    assert metrics == expected and difference <= MAX_DIFFERENCE
    assert all(ours[1] == theirs[1] for ours, theirs in pairs), "they differ on which choices are greedy"


if __name__ == "__main__":
    main()
