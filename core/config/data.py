"""The [data] section."""

from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt

from afresh.core.config.section import Section, locate


class DataConfig(Section):
    train: str
    """The problems to train on."""
    eval: str | None = None
    """Held-out problems, evaluated before and after training and every `eval.every` steps."""
    prompt_column: str | None = None
    """The column with the prompt: a string or a list of chat messages. Default: recognised."""
    answer_column: str | None = None
    """The column with the answer. Default: recognised."""
    system: str | None = None
    """A system message for prompts that have none."""
    prefill: str = ""
    """Text that starts the reply. It is outside the loss, and the verifier sees it."""
    chat_template: bool | str = True
    """`true`: the model's own, if it has one. `false`: none. Or a Jinja template, as text or a file."""
    chat_template_arguments: dict[str, Any] = {}
    """Passed to the chat template, such as `{enable_thinking = false}`."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are counted, shown and left out. Default: what the model's context leaves."""

    def located(self, base: Path) -> Self:
        files = {name: getattr(self, name) for name in ("train", "eval", "chat_template")}
        return self.model_copy(update={key: locate(name, base) for key, name in files.items() if isinstance(name, str)})
