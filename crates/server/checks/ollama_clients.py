"""Drives Ollama's routes with its official Python and JavaScript clients, against real models on one port."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import ollama
from serving import arguments, serve

PICTURE = Path("testdata/oracle/vision/pictures/wide.png").resolve()
QUESTION = [{"role": "user", "content": "Name three rivers in Europe."}]
GREEDY = {"temperature": 0, "num_predict": 24}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}


def weather(city: str) -> str:
    """Gives the weather in a city.

    Args:
        city: The city's name
    """
    return f"It is 23 degrees and sunny in {city}."


def check_replies(client: ollama.Client, model: str) -> str:
    whole = client.chat(model, QUESTION, options=GREEDY)
    parts = list(client.chat(model, QUESTION, options=GREEDY, stream=True))
    text: str = whole.message.content or ""
    assert text and text == "".join(part.message.content or "" for part in parts)
    assert parts[-1].done and parts[-1].eval_count == whole.eval_count

    first = client.generate(model, QUESTION[0]["content"], options=GREEDY)
    assert first.response == text
    second = client.generate(model, "Name one more.", context=first.context, options=GREEDY)
    assert (second.prompt_eval_count or 0) > len(first.context or [])

    answer = client.chat(model, [{"role": "user", "content": "What is France's capital?"}], format=SCHEMA)
    assert json.loads(answer.message.content or "")["city"] in ("Paris", "Oslo")
    return text


def check_tools(client: ollama.Client, model: str) -> None:
    question = ollama.Message(role="user", content="What is the weather in Paris?")
    turn = client.chat(model, [question], tools=[weather], think=False, options={"temperature": 0}).message
    assert turn.tool_calls, turn
    call = turn.tool_calls[0].function
    result = ollama.Message(role="tool", tool_name=call.name, content=weather(**call.arguments))
    answer = client.chat(model, [question, turn, result], options={"temperature": 0, "num_predict": 64})
    assert "23" in (answer.message.content or ""), answer


def check_models(client: ollama.Client, chat: str, embedder: str, seeing: str) -> None:
    assert [model.model for model in client.list().models] == [chat, embedder, seeing]
    shown = client.show(seeing)
    assert "vision" in (shown.capabilities or []) and shown.modelinfo
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] > 0

    assert client.generate(seeing, "Describe this.", images=[PICTURE], options=GREEDY, keep_alive=0).response
    assert [len(vector) for vector in client.embed(embedder, ["a", "b"], dimensions=8).embeddings] == [8, 8]
    assert [model.model for model in client.ps().models] == [chat, embedder]
    try:
        client.chat("absent", QUESTION)
    except ollama.ResponseError as error:
        assert error.status_code == 404 and chat in error.error
    else:
        raise AssertionError("an unknown model answered")


def check_javascript(url: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, "ollama"], check=True)
        script = shutil.copy(Path(__file__).with_suffix(".mjs"), folder)
        subprocess.run(["node", script, url, *names], check=True)


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeing", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    args = parser.parse_args()
    with serve(args, "-m", args.embedder, "-m", args.seeing, "-c", "4096") as server:
        client = ollama.Client(server.url)
        text = check_replies(client, args.model)
        check_tools(client, args.model)
        check_models(client, args.model, args.embedder, args.seeing)
        check_javascript(server.url, args.model, args.embedder, args.seeing, str(PICTURE), text)
    print("both clients work")


if __name__ == "__main__":
    main()
