"""Whether a hint or a strategy gives the answer away. The problem's own verifier judges what is equivalent."""

import re
import unicodedata
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from afresh.core.records import Problem, Verdict

Grade = Callable[[Problem, list[str]], Awaitable[list[Verdict]]]

_MOST_CANDIDATES = 64
_NUMBER = r"\d[\d,]*(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+"
_MARKED = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"\$\$?(.+?)\$\$?",
        r"\\[(\[](.+?)\\[)\]]",
        r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
        r"`([^`\n]+)`",
        r"\*\*(.+?)\*\*",
        r"(?:=|≈|\b(?:is|equals|gives|get|be)\b)\s*((?:(?!\. |, |; | is | and )[^=\n])+)",
        r"([(\[][^()\[\]]*,[^()\[\]]*[)\]])",
        r"(\S*[\\^√π/*]\S*)",
        rf"(-?(?:\d+ )?(?:{_NUMBER})\s*/\s*(?:{_NUMBER}))",
        rf"(-?(?:{_NUMBER})\s*(?:%|percent|thousand|million|billion))",
        rf"(-(?:{_NUMBER}))",
        rf"({_NUMBER})",
        r"(\d+)",
    )
]
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SMALL = {word: value for value, word in enumerate([*_UNITS.split(), "seventeen", "eighteen", "nineteen"])}
_TENS = {word: 10 * i for i, word in enumerate("twenty thirty forty fifty sixty seventy eighty ninety".split(), 2)}  # noqa: SIM905
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_PARTS = {
    "half": 2,
    "halves": 2,
    "third": 3,
    "quarter": 4,
    "fourth": 4,
    "fifth": 5,
    "sixth": 6,
    "eighth": 8,
    "tenth": 10,
}
_WORD = "|".join(sorted([*_SMALL, *_TENS, *_SCALES], key=len, reverse=True))
_SPELT = re.compile(rf"\b(?:{_WORD})\b(?:(?:[ -]|(?<=hundred) and )(?:{_WORD})\b)*", re.IGNORECASE)
_PART = re.compile(rf"\b(?:(\d+)[ -])?({'|'.join(_PARTS)})s?\b", re.IGNORECASE)


async def leaks(text: str, problem: Problem, grade: Grade) -> bool:
    """Errs toward yes: a hint that mentions the answer's value for another reason is lost too."""
    if isinstance(problem.answer, dict):
        candidates = list(dict.fromkeys(_programs(text)))
    elif _quotes_answer(text, problem):
        return True
    else:
        candidates = [text, *(f"The answer is \\boxed{{{each}}}" for each in dict.fromkeys(_values(text)))]
    if len(candidates) > _MOST_CANDIDATES:
        return True
    return any(verdict.error is None and verdict.score == 1 for verdict in await grade(problem, candidates))


def _quotes_answer(text: str, problem: Problem) -> bool:
    answers = [str(each) for each in (problem.answer if isinstance(problem.answer, list) else [problem.answer]) if each]
    options = problem.columns.get("options")
    if isinstance(options, list):
        for letter in [each for each in answers if len(each) == 1]:
            with suppress(IndexError):
                answers.append(re.sub(r"^\(?[A-Za-z][.)]\s*", "", str(options[ord(letter.upper()) - ord("A")])))
    text = unicodedata.normalize("NFKC", text)
    return any(_mention(answer.strip()).search(text) for answer in answers if answer.strip())


def _mention(answer: str) -> re.Pattern[str]:
    if answer in ("A", "I", "a"):  # also English words
        return re.compile(
            rf"(?i:option|choice|answer(?: is)?:?|choose|pick|select) \(?{answer}\b|\b{answer}\)|\b{answer} is\b"
        )
    return re.compile(rf"(?<![\w.]){re.escape(answer)}(?!\w|\.\d)", re.IGNORECASE if len(answer) > 1 else 0)


def _values(text: str) -> Iterator[str]:
    text = _SPELT.sub(
        lambda match: str(_spelt_value(match[0])), unicodedata.normalize("NFKC", text).replace("\u2044", "/")
    )
    text = _PART.sub(lambda match: f"{match[1] or 1}/{_PARTS[match[2].lower()]}", text)
    text = re.sub(r"(?i)\b(?:minus|negative) (?=\d)|\u2212", "-", text)
    for pattern in _MARKED:
        for match in pattern.finditer(text):
            if value := match[1].strip(" .,;:$"):
                yield value


def _spelt_value(words: str) -> int:
    total = part = 0
    for word in re.findall(_WORD, words.lower()):
        if word not in _SCALES:
            part += (_SMALL | _TENS)[word]
        elif _SCALES[word] < 1000:
            part = max(part, 1) * _SCALES[word]
        else:
            total, part = total + max(part, 1) * _SCALES[word], 0
    return total + part


def _programs(text: str) -> Iterator[str]:
    """The text as it is, each block of code in it, and each inline expression as a function's body."""
    yield text
    blocks = re.findall(r"```[^\n]*\n(.*?)(?:```|\Z)", text, re.DOTALL)
    blocks += re.findall(r"(?m)^(?:(?:import|from|def|class) .*\n?(?:[ \t]+.*\n?|\n)*)+", text)
    for block in (*blocks, "\n".join(blocks)):
        yield f"```python\n{block}\n```"
    for code in re.findall(r"(?<!`)`([^`\n]+)`(?!`)", text):
        yield f"```python\n{code}\n```"
        yield f"    return {code.removeprefix('return ')}\n"
