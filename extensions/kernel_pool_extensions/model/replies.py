"""Finds the code in what a model said."""

import re
from dataclasses import dataclass

_TAGS = {
    "python": ("python", "python3", "py", "ipython"),
    "deno": ("deno", "typescript", "ts", "javascript", "js", "mjs"),
    "bash": ("bash", "sh", "shell", "zsh"),
    "sql": ("sql", "duckdb", "postgresql", "postgres", "sqlite"),
    "c++": ("c++", "cpp", "cxx"),
    "c#": ("c#", "csharp", "cs"),
    "go": ("go", "golang"),
    "rust": ("rust", "rs"),
    "ruby": ("ruby", "rb"),
}
# Some models start a fence at the end of a sentence, and close one at the end of the code.
_OPENING = re.compile(r"( *)(?:[^`~]*[:.] *)?(`{3,}|~{3,}) *([\w+#-]*)[^`]*")
_SENTENCE = re.compile(r"\**[A-Z](?:[a-z'\u2019]*[,!.]? [A-Za-z`'\"][^=;]*|[a-z]+[.!])")
_SIGN_OF_CODE = re.compile(r"[=(){}|$;<>*]|^\s*(import|from|select|echo|printf)\b", re.I | re.M)
_SQL_CLAUSE = re.compile(r"(Select|From|Where|Group|Order|With|Create|Insert|Join|Limit) .*[^.:]")


@dataclass(frozen=True)
class Reply:
    text: str
    """What the model said, without the reasoning that it put in `<think>` tags."""
    cut_off: bool = False
    """Whether the model was stopped before it had finished."""

    def code(self, language: str) -> str | None:
        """The code that the reply offers, or `None`. Code that was cut off is never returned.

        Of several blocks it is the longest, or a later version of that one: the others tend to
        show the fault, a call or the output.
        """
        blocks = self.blocks(language)
        if not blocks:
            return None
        longest = max(blocks, key=len)
        words = set(re.findall(r"\w+", longest))
        return next(block for block in reversed(blocks) if _is_version_of(block, longest, words))

    @property
    def why_no_code(self) -> str:
        """What to tell the model when `code` finds none."""
        if self.cut_off:
            return "the reply was cut off before its code ended"
        return "the reply has no code"

    def blocks(self, language: str) -> list[str]:
        """Every whole block that may be in this language, in order."""
        text = without_reasoning(self.text).replace("\r\n", "\n").removeprefix("\ufeff")
        found = _fenced_blocks(text)
        if not found:
            return [] if self.cut_off else _unfenced(text)
        name = language.lower()
        tags = next((tags for tags in _TAGS.values() if name in tags), (name,))
        whole = [(tag, code) for tag, code, closed in found if closed or not self.cut_off]
        wanted = tags if any(tag in tags for tag, _, _ in found) else ("",)
        return [code for tag, code in whole if tag in wanted and code.strip()]


def fenced(code: str, language: str = "") -> str:
    """Code for a prompt, in a fence that nothing in the code can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall(r"`+", code)), default=0))
    return f"{fence}{'typescript' if language == 'deno' else language}\n{code.rstrip()}\n{fence}"


def without_reasoning(text: str) -> str:
    """Remove the `<think>` block that opens a reply. Either of its tags may be missing."""
    opened = re.match(r"\s*<(think|thinking|reasoning)>", text)
    if opened:
        return text.partition(f"</{opened[1]}>")[2].lstrip("\n")
    closed = re.search(r"^</think>$", text, re.M)
    if closed and "<think>" not in text[: closed.start()]:
        return text[closed.end() :].lstrip("\n")
    return text


def _fenced_blocks(text: str) -> list[tuple[str, str, bool]]:
    """Each block's tag, its code, and whether it was closed."""
    blocks = []
    lines = iter(text.split("\n"))
    for line in lines:
        if len(line) > 500 or not (opening := _OPENING.fullmatch(line)):
            continue
        indent, fence, tag = opening.groups()
        body, closed = [], False
        for inner in lines:
            bare = inner.rstrip()
            before = bare.rstrip(fence[0])
            # A fence that is set further in belongs to the code, as in a docstring.
            nested = not before.strip() and len(before) > len(indent) + 3
            if closed := len(bare) - len(before) >= len(fence) and not nested:
                body.append(before)
                break
            body.append(inner)
        blocks.append((tag.lower(), _dedented(body), closed))
    return blocks


def _unfenced(text: str) -> list[str]:
    lines = text.split("\n")
    kept = [index for index, line in enumerate(lines) if line.strip() and not _is_prose(line)]
    code = _dedented(lines[kept[0] : kept[-1] + 1]) if kept else ""
    if inline := re.fullmatch(r"(`+)([^`\n]+)\1\n", code):
        code = f"{inline[2]}\n"
    return [code] if _SIGN_OF_CODE.search(code) else []


def _is_prose(line: str) -> bool:
    return bool(_SENTENCE.fullmatch(line.rstrip())) and not _SQL_CLAUSE.fullmatch(line)


def _dedented(lines: list[str]) -> str:
    margin = min((len(line) - len(line.lstrip(" ")) for line in lines if line.strip()), default=0)
    return "\n".join(line[margin:] for line in lines).lstrip("\n").rstrip() + "\n"


def _is_version_of(block: str, longest: str, words: set[str]) -> bool:
    heading = re.search(r"^(?:export )?(?:async )?(?:def|class|function) \w+", longest, re.M)
    if heading:
        return bool(re.search(rf"^{heading[0]}\b", block, re.M))
    return 2 * len(words & set(re.findall(r"\w+", block))) >= len(words) + bool(words)
