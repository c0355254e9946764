"""Chooses a completion's final answer: the last one that it states. The reference plays no part in the choice."""

import re
from itertools import pairwise
from typing import NamedTuple

from afresh.verifiers.notation import narrow
from afresh.verifiers.prose import Value, sentence_end, values
from afresh.verifiers.quantities import spelled
from afresh.verifiers.replies import ANSWER_TAG, boxes, visible

_MARKER = re.compile(
    r"""(?P<hash>\#{4})(?!\#)
      | \banswer(?:\ to\ (?:the|this|your)\ \w+)?[*_]*
        (?:\ *[:=]|,?\ (?:\w+,\ )?(?:is|are|was|(?:would|should|must|will|could|might|may)\ be)\b|(?=\ *\n))
      | ^A: | 答案\s*(?:应该?|就)?[是为:] | 答:""",
    re.I | re.M | re.X,
)
_FILLER = re.compile(
    r"(?:[\s:*_,]|\b(?:is|therefore|thus|then|simply|just|indeed|clearly|actually|exactly|approximately|about"
    r"|equal to|either|probably|still|option)\b)*",
    re.I,
)
_NEXT_QUESTION = re.compile(
    r"^[\s#*\[]{0,8}(?:(?:new |next )?(?:question|problem|exercise)|q|user|human|问题|题目|问)(?: ?\d+)?[*\]]*[:\]]",
    re.I | re.M,
)
_JOINED = re.compile(
    r"(?:[\s,;.$*/或者和]|\\[()\[\],; ]|\\q?quad|\\text|[{}]|\b(?:or|and)\b|\b[a-z](?:_\w)? ?=)*", re.I
)
_OR = re.compile(
    r"(?:[\s$*.,(]|\\[)\]])*(?P<unit>(?!or\b)[a-z]+[\s,(]+)?"
    r"(?:(?:or|maybe|perhaps|possibly|alternatively|(?:but |though |although )?it (?:could|might|may)(?: also)? be)\b"
    r"[\s,]*(?:(?:maybe|perhaps|possibly|else|even|it(?: is|'s| could be| might be))\s+)*|或者?是?|也可能是)",
    re.I,
)
_DOUBT = re.compile(
    r"\b(?:maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also |equally |just as well )?be|equally"
    r"|as likely|another (?:candidate|possib|option|guess)\w*|also possible|(?:can ?not|can't) (?:choose|decide|tell)"
    r"|not sure|unsure|one of (?:these|them)|take your pick)\b|^\W*(?:or|otherwise)\b|\bor\W*$|也可能|或者|也许|不确定",
    re.I,
)
_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|wrong|correct(?:ed|ion)|recheck\w*|instead)\b|错|更正", re.I)
_DENIED = re.compile(r"(?:\bnot|n't|\bnever|\bthan|不是|不等于|不为)(?:\s+(?:be|equal|to))*(?:[\s$*]|\\\()*$", re.I)
_RETRACTED = re.compile(
    r"[\s$*,.]*(?:(?:but |no,? )?(?:that|this|which) )?is(?: not|n't)? ?(?:wrong|incorrect|(?<=t )(?:right|correct|the answer))\b",
    re.I,
)
_UNFINISHED = re.compile(
    r"\b(?:(?:do not|don't) know|(?:can ?not|can't|could not|couldn't|unable to) (?:\w+ )?(?:solve|go|find|work|say|tell"
    r"|determine|finish|answer|continue|figure|decide|choose|get|see|compute)|not sure|unsure|no idea|give up|stuck"
    r"|let me(?! know)|let's|let us|(?:we|i)(?: still| now| first)? (?:need|have) to|not enough information)\b"
    r"|不知道|无法|不会|不确定",
    re.I,
)
_PREMISE = re.compile(
    r"\W*(?:suppose|assume|let|try|step|first,|given|we are (?:given|told)|the (?:problem|question)|已知|假设|题目)",
    re.I,
)
_TRAILING_CLAUSE = re.compile(r"\s(?:after|because|since|in|for|over|on|per|when|from|to|at|among|out of|with)\s|\(")
_SENTENCE_START = re.compile(r"[.!?]\s+|[。\n]")
_WORDS = re.compile(r"\(?[^\W\d][\w'-]*\)?(?: [^\W\d][\w'-]*){0,3}(?=\s*(?:[,*]|$| because| since))")
_COMMENT = re.compile(
    r"(?:not|correct|right|wrong|incorrect|consistent|reasonable|verified|confirmed|valid|unique|as|in|given|shown|below"
    r"|above|what|that|this|the|an?\s|\w+ed\b(?<!\bred)(?<!undefined))\b",
    re.I,
)


class Statement(NamedTuple):
    start: int
    end: int
    answers: tuple[str, ...]
    marked: bool = False  # in a box or tags, and not just in prose


def final_answers(text: str) -> tuple[str, ...]:
    """What the completion gives as its answer: nothing, one value, or several that it offers side by side."""
    return _final(narrow(visible(text)))


def _final(text: str) -> tuple[str, ...]:
    found = _statements(text)
    # A base model goes on to invent the next question and answers that too.
    if found and (question := _NEXT_QUESTION.search(text, found[0].end)):
        text = text[: question.start()]
        found = _statements(text)
    if not found:
        return _conclusion(text)
    last = found[-1]
    if _DENIED.search(text[max(last.start - 30, 0) : last.start]) or _RETRACTED.match(text, last.end):
        return _final(text[: last.start]) if len(found) == 2 else ()
    answers = [*last.answers, *_alternatives(text, last.end)]
    for later, earlier in pairwise(reversed(found)):
        if not _side_by_side(text[earlier.end : later.start], text[last.end : last.end + 200]):
            break
        answers[:0] = earlier.answers
    return tuple(dict.fromkeys(filter(None, map(str.strip, answers)))) if any(last.answers) else ()


def _statements(text: str) -> list[Statement]:
    found = [Statement(tag.start(), tag.end(), _inside(tag[1]), True) for tag in ANSWER_TAG.finditer(text)]
    rest = ANSWER_TAG.sub(lambda tag: "\0" * len(tag[0]), text)
    found += [Statement(start, end, (content,), True) for start, end, content in boxes(rest)]
    marked = bool(found)
    for marker in list(_MARKER.finditer(rest))[-200:]:
        if statement := _after_marker(rest, marker, marked):
            found.append(statement)
    return sorted(found)


def _inside(tagged: str) -> tuple[str, ...]:
    """Answer tags may hold a bare value or a whole reply."""
    is_reply = (
        "\\boxed" in tagged or _MARKER.search(tagged) or re.match(r"\s*(?:[^\W\d]{2,},? +){2}|\s*[一-鿿]{2}", tagged)
    )
    return (is_reply and _final(tagged)) or (tagged.strip(),)


def _after_marker(text: str, marker: re.Match[str], marked: bool) -> Statement | None:
    start = marker.end() + len((_FILLER.match(text, marker.end()) or [""])[0])
    sentence = text[start : sentence_end(text, start)]
    if "\0" in sentence or any(boxes(sentence)) or text.startswith("?", start + len(sentence)):
        return None
    if marker["hash"] and re.match(r"\d+[.):] +\**[A-Z]|[^\d\n]*[a-z] |[A-Z]\w+\s*\n\s*\S", text[start : start + 80]):
        return None  # a Markdown heading
    if re.search(
        r"\b(?:if|whether|suppose|unless)(?: \w+){0,2} $", text[max(marker.start() - 30, 0) : marker.start()], re.I
    ):
        return None
    found = values(sentence)
    if found and re.fullmatch(r"(?:negative|minus|负)?\s*", lead := sentence[: found[0].start], re.I):
        value = found[0]._replace(text=lead.lower() + found[0].text)
        # In "the answer is 3 boxes of 4 = 12" the value is where the sum comes out.
        value = next(
            (later for later in reversed(found) if "=" in sentence[found[0].end : later.start + 1][-3:]), value
        )
    elif words := _WORDS.match(sentence):
        if marked and (_COMMENT.match(sentence) or (" " in words[0] and spelled(words[0]) is None)):
            return None
        if _COMMENT.match(sentence) and not sentence.lower().startswith("the "):
            return None
        value = Value(0, words.end(), words[0])
    elif found and not marked and not _COMMENT.match(sentence.removeprefix("that ")):
        answers = _conclusion(sentence + ".")
        return Statement(marker.start(), start + len(sentence), answers) if answers else None
    else:
        return None
    return Statement(marker.start(), start + value.end, (value.text,))


def _alternatives(text: str, position: int) -> list[str]:
    """The values that follow an answer with "or" or "and"."""
    found: list[str] = []
    while len(found) < 20:
        link = _OR.match(text, position) or re.compile(r"(?P<unit>),? and |\s*[,和]\s*(?=\$)").match(text, position)
        if not link:
            break
        sentence = text[link.end() : sentence_end(text, link.end())]
        value = next(iter(values(sentence)), None)
        if not value or sentence[: value.start].strip(" *"):
            break
        rest = sentence[value.end :].strip(" *)")
        if link.re is not _OR and rest and not re.match(r",|and\b", rest):
            break  # "12, and 3 are left over"
        if (
            link["unit"] and rest[:1].isalpha() and not rest.startswith(link["unit"].strip(" ,("))
        ) or "\\boxed" in value.text:
            break  # "90 minutes, or 1.5 hours"
        found.append(value.text)
        position = link.end() + value.end
    return found


def _side_by_side(between: str, after: str) -> bool:
    """Whether two statements are offered together. Otherwise the later one replaces the earlier."""
    if _JOINED.fullmatch(between):
        return True
    if len(between) > 300 or _CORRECTION.search(between):
        return False
    lead = _SENTENCE_START.split(between.rstrip())[-1].rstrip("$\\([ ").removesuffix("the")
    return bool(_DOUBT.search(lead) or _DOUBT.search(after))


def _conclusion(text: str) -> tuple[str, ...]:
    """With no statement, the value that the text ends on, unless it is a premise, a question or a dead end."""
    text = text[-2000:].rstrip()
    starts = [0, *(match.end() for match in _SENTENCE_START.finditer(text))]
    for start, end in list(pairwise([*starts, len(text)]))[:-5:-1]:
        sentence = text[start:end]
        if _UNFINISHED.search(sentence) or sentence.rstrip().endswith("?"):
            return ()
        if found := values(sentence):
            return _concluding(sentence, found)
    bare = text.strip(" \n.*。")
    return (bare,) if len(bare.split()) <= 2 and _WORDS.fullmatch(bare) else ()


def _concluding(sentence: str, found: list[Value]) -> tuple[str, ...]:
    found = [value for value in found if not _DENIED.search(sentence[: value.start])]
    if not found or _PREMISE.match(sentence) or _RETRACTED.match(sentence, found[-1].end):
        return ()
    tail = sentence[found[-1].end :].rstrip()
    if len(tail.split()) > 4 and tail[-1].isalnum():
        return ()  # cut off in mid-sentence
    # "So she has 12 left after 3 days": the main clause holds the answer.
    while len(found) > 1 and "=" not in found[-1].text and _is_aside(sentence[found[-2].end : found[-1].start]):
        found = found[:-1]
    answers = [found[-1].text]
    for later, earlier in pairwise(reversed(found)):
        between = sentence[earlier.end : later.start]
        if not (_OR.fullmatch(between) or re.fullmatch(r",? and |,\s*|和", between)):
            break
        if "and" in between and "=" in later.text and earlier.text[:1] != later.text[:1]:
            break
        answers.insert(0, earlier.text)
    return tuple(answers)


def _is_aside(between: str) -> bool:
    has_verb = re.search(r"\b(?:is|are|was|were|be|has|have|so|gets?|gives?|makes?|equals?|comes?|total)\b|,", between)
    return (
        bool(_TRAILING_CLAUSE.search(between))
        and not has_verb
        and len(between.split()) <= 6
        and not between.endswith(" to ")
    )
