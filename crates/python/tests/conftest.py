"""What the tests share."""

import signal

import celer
import pytest

from . import CPU, LLAMA, LONG_CONTEXT, ORACLE

# It reasons if asked to. It has no place for tools, so celer describes them.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}"
)


@pytest.fixture(autouse=True, scope="session")
def _heed_ctrl_c():
    """A shell starts a background job with the signal ignored, and children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def llama():
    with celer.load(LLAMA, parallel=4, **CPU) as model:
        yield model


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with celer.load(LLAMA, chat_template=template, ctx_size=2048, **CPU) as model:
        yield model


@pytest.fixture
def one_at_a_time():
    """It answers nothing more until an endless reply has been cancelled."""
    with celer.load(LLAMA, parallel=1, ctx_size=LONG_CONTEXT, **CPU) as model:
        yield model


@pytest.fixture(scope="session")
def embedder():
    with celer.load(ORACLE / "pooled/bert", precision="f32", **CPU) as model:
        yield model


@pytest.fixture(scope="session")
def reranker():
    with celer.load(ORACLE / "pooled/bert_reranker", precision="f32", **CPU) as model:
        yield model
